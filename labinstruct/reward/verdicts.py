"""A judge's answers about a video, or the reason why there are none."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic import ValidatorFunctionWrapHandler, field_validator

from labinstruct.data.task import Item as Item  # public through this package
from labinstruct.data.task import ItemId, refuse_repeats
from labinstruct.progress import printable
from labinstruct.schema import Record, Word, fold

MAX_REASON_LENGTH = 1000


class Verdict(Word):
    """`YES` is always the good answer. `UNJUDGEABLE` means that the frames do not show enough."""

    YES = "yes"
    NO = "no"
    UNJUDGEABLE = "unjudgeable"


@dataclass(frozen=True)
class Answer:
    """The verdict on one checklist item. `confidence` and `rationale` do not affect the score."""

    item: Item
    verdict: Verdict
    confidence: float | None = None
    rationale: str = ""


def majority(votes: Sequence[Sequence[Answer]]) -> list[Answer]:
    """An item is `yes` or `no` if over half of the votes say so. Otherwise it is unjudgeable."""

    def of_one_item(*answers: Answer) -> Answer:
        [(verdict, count)] = Counter(answer.verdict for answer in answers).most_common(1)
        if 2 * count <= len(answers):
            return Answer(answers[0].item, Verdict.UNJUDGEABLE, rationale="The votes were split.")
        first = next(answer for answer in answers if answer.verdict is verdict)
        return replace(first, confidence=count / len(answers)) if len(answers) > 1 else first

    return list(map(of_one_item, *votes))


@dataclass(frozen=True)
class Failure:
    """A video without verdicts. It has no score, not even 0."""

    reason: str
    is_refusal: bool = False
    """Whether this very video was turned away. Otherwise any video would have failed as it did."""

    @classmethod
    def of(cls, error: object) -> "Failure":
        """Keep one printable line, because a server's text ends up in terminals and logs."""
        return cls(printable(str(error))[:MAX_REASON_LENGTH], isinstance(error, Refusal))


class JudgeError(Exception):
    """The judge gave no usable answer for this video."""


class Refusal(JudgeError):
    """The judge works, but will not answer for this video, as when a content filter blocks it."""


class Result(Record):
    """One entry of `qa_results`."""

    qa_id: ItemId
    verdict: Verdict
    confidence: float | None = None
    rationale: str | None = None
    question: str | None = None
    dimension: str | None = None
    importance: str | None = None

    @field_validator("verdict", mode="before")
    @classmethod
    def _accept_the_official_pages_spelling(cls, word: Any) -> Any:
        return Verdict.UNJUDGEABLE if fold(str(word)) == "unjudgable" else word

    @field_validator("confidence", "rationale", "question", "dimension", "importance", mode="wrap")
    @classmethod
    def _ignore_invalid_remarks(cls, value: Any, parse: ValidatorFunctionWrapHandler) -> Any:
        try:
            return parse(value)
        except ValueError:
            return None


class Reply(Record):
    """The official reply format, which a judge sends and a verdict file stores."""

    qa_results: list[Result]

    @field_validator("qa_results")
    @classmethod
    def _ids_are_unique(cls, results: list[Result]) -> list[Result]:
        refuse_repeats(result.qa_id for result in results)
        return results

    def answers(self, checklist: Sequence[Item]) -> list[Answer]:
        """Match results to items by id, in any order."""
        results = {result.qa_id.casefold(): result for result in self.qa_results}
        items = {item.qa_id.casefold(): item for item in checklist}
        if missing := [item.qa_id for key, item in items.items() if key not in results]:
            raise JudgeError(f"no verdict for {', '.join(missing)}")
        if extra := [result.qa_id for key, result in results.items() if key not in items]:
            raise JudgeError(f"a verdict for {', '.join(extra)}, which the checklist lacks")
        return [
            Answer(item, result.verdict, result.confidence, result.rationale or "")
            for item, result in ((item, results[key]) for key, item in items.items())
        ]
