"""The planner divides an instruction among the segments of a stepwise video."""

import io
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import Field, model_validator

from labinstruct.data.task import Dimension, Importance, Item, Level, Task
from labinstruct.errors import InputError
from labinstruct.files import digest, write_json
from labinstruct.llm.meter import Meter
from labinstruct.llm.replies import BadReply, extract_json
from labinstruct.llm.usage import Limits, Usage, estimate
from labinstruct.models.sizes import Size, photo_size, scaled
from labinstruct.plugins import load_object
from labinstruct.progress import track
from labinstruct.reward.judges import Identity
from labinstruct.reward.judges.settings import USAGE_FOLDER, JudgeSettings
from labinstruct.reward.verdicts import Failure
from labinstruct.schema import Record, read_record, validate
from labinstruct.video.pictures import read_photo

if TYPE_CHECKING:
    from labinstruct.llm.chat import ChatClient

FORMAT = 1
PLANNER = ".planner"
"""The folder, within a command's --out, for the usage of a planner with limits of its own."""
SIMULATED = "labinstruct.sim.planner:plan"
PHOTO_SIDE = 1024
OUTPUT_TOKENS_PER_SEGMENT = 300

ROLE = "You plan videos of laboratory work for a video model that makes one short clip at a time."
REQUEST = f"""\
The photo above is the first frame of a video that must show this work:

{{instruction}}

Divide the work, in its order, among exactly {{segments}} segment(s) of {{seconds:.1f}} seconds. \
Leave nothing out, and add nothing. Each segment starts on the last frame of the one before.

For each segment, write:
- "instruction": what happens in it, in at most 100 words. The video model sees only this text and \
the segment's first frame. So name every object by its look and place, repeat what holds \
throughout, such as a fixed camera, and never refer to another segment.
- "questions": three to five questions that a viewer of this segment alone can answer, each worded \
so that "yes" means that the work was done well. Ask about each action and about its result. A \
question's "dimension" is one of: {", ".join(Dimension)}. Its "importance" is one of: \
{", ".join(Importance)}.

Reply with one JSON object and nothing else:
{{{{"segments": [{{{{"instruction": "...", "questions": [{{{{"question": "...", \
"dimension": "...", "importance": "..."}}}}]}}}}]}}}}"""


# The limits of length end a reply in which constrained decoding loops.
class Question(Record):
    question: str = Field(min_length=1, max_length=400)
    dimension: Dimension
    importance: Importance


class Segment(Record):
    instruction: str = Field(min_length=1, max_length=1500)
    questions: tuple[Question, ...] = Field(min_length=1, max_length=10)


class Reply(Record):
    segments: tuple[Segment, ...]


class CachedPlan(Reply):
    format: int = FORMAT
    planner: Identity


@dataclass(frozen=True)
class Brief:
    """All that a planner is told of a task."""

    photo: Path
    instruction: str
    segments: int
    seconds: float
    """The time that one segment takes in the video."""

    @property
    def text(self) -> str:
        return REQUEST.format_map(vars(self))

    @property
    def photo_size(self) -> Size:
        size = photo_size(self.photo)
        return scaled(size, min(1, PHOTO_SIDE / max(size)), multiple=1)


def segment_task(task: Task, number: int, instruction: str, questions: Sequence[Question]) -> Task:
    """A segment is a Level 1 task. Its own id keeps its verdicts apart from those of the whole."""
    items = tuple(Item(qa_id=f"q{n:02}", **dict(each)) for n, each in enumerate(questions, 1))
    return Task(f"{task.id}, segment {number}", Level.L1, instruction, items, task.first_frame)


class PlannerSettings(JudgeSettings):
    """This chat model, or `sim`, plans [stepwise videos](evaluating.md#stepwise-generation). By
    default, the judge does. The keys prompt_file, votes and device do not apply to it."""

    @model_validator(mode="after")
    def _has_no_key_of_a_judge_alone(self) -> Self:
        if self.prompt_file or self.device or self.votes > 1:
            raise ValueError("a planner takes no prompt_file, votes or device. Remove that key.")
        return self

    def for_tasks(self, data: Path, tasks: Sequence[Task]) -> Self:
        return self


@dataclass(frozen=True)
class Planner:
    settings: JudgeSettings
    out: Path
    """The folder that holds its cache and its usage."""
    has_own_limits: bool
    """Otherwise its requests count as the judge's, at those prices and under that cap."""

    @classmethod
    def of(cls, own: PlannerSettings | None, judge: JudgeSettings | None, out: Path) -> Self:
        if not (settings := own or judge) or settings.kind not in ("hosted", "simulated"):
            raise InputError(
                "Stepwise generation needs a chat model as its planner. Give --planner.model with "
                "--planner.base-url or --planner.serve. In the simulated lab, its name is sim."
            )
        has_limits = bool(own and any(getattr(own, key) for key in Limits.model_fields))
        if has_limits and judge and judge.is_capped and not settings.is_capped:
            raise InputError(
                "The planner has prices or rates of its own, so the judge's cap would not cover "
                "it. Give it a cap too, with --planner.max-cost or --planner.max-total-tokens."
            )
        return cls(settings, out, has_limits or not judge)

    @cached_property
    def identity(self) -> Identity:
        """It is known as a judge is, with its own prompt in place of a judge's."""
        settings = self.settings
        if settings.kind == "simulated":
            return Identity(model="sim", simulated=True)
        options = settings.options | settings.model_dump(include={"detail"}, exclude_none=True)
        options["response_format"] = "none" if settings.no_json_request else settings.reply_format
        own = {"prompt": digest(ROLE, REQUEST), "papers_prompt": False, "votes": 1}
        return settings.identity().model_copy(update=own | {"options": options})

    def estimate(self, brief: Brief) -> Usage:
        output, is_low = OUTPUT_TOKENS_PER_SEGMENT * brief.segments, self.settings.detail == "low"
        return estimate(ROLE + brief.text, output, 1, brief.photo_size, is_low)

    def cached(self, brief: Brief) -> list[tuple[Segment, ...]]:
        """Return the plans that this planner has made for the brief, the earliest first."""
        plans = []
        for file in sorted(self._folder(brief).glob("[!.]*")):
            with suppress(InputError):  # a damaged entry is a cache miss
                if self.identity.can_reuse(
                    (entry := read_record(CachedPlan, file, FORMAT)).planner
                ):
                    plans.append(entry.segments)
        return plans

    def plan_all(
        self,
        briefs: Sequence[Brief],
        check: Callable[[Brief, Sequence[Segment]], None],
        judges_meter: Meter | None,
        processes: int,
    ) -> list[tuple[Segment, ...] | Failure]:
        """`check` raises InputError for a plan that the video model cannot take."""
        from labinstruct.llm.chat import ChatError  # openai is slow to import

        meter = judges_meter
        if self.has_own_limits or not meter:
            meter = Meter(self.settings, self.out / PLANNER / USAGE_FOLDER, processes)
        chat = self.settings.chat() if self.settings.kind == "hosted" else None
        if chat:
            chat.meter = meter
        one_at_a_time = threading.Lock()  # a tokenizer is not made for threads

        def accepted(brief: Brief, reply: Any) -> tuple[Segment, ...]:
            try:
                segments = validate(Reply, reply, "the plan").segments
                if len(segments) != brief.segments:
                    raise BadReply(f"the plan has {len(segments)} segments, not {brief.segments}")
                with one_at_a_time:
                    check(brief, segments)
            except InputError as error:
                raise BadReply(str(error)) from None
            return segments

        def plan(brief: Brief) -> tuple[Segment, ...] | Failure:
            for segments in self.cached(brief):
                with suppress(BadReply):  # it was made for a model that reads longer texts
                    return accepted(brief, {"segments": segments})
            try:
                segments = self._ask(chat, brief, partial(accepted, brief))
            except (BadReply, ChatError) as error:
                return Failure.of(f"the planner gave no plan: {error}")
            entry, folder = (
                CachedPlan(segments=segments, planner=self.identity),
                self._folder(brief),
            )
            with meter.saving(folder):
                number = len([*folder.glob("[!.]*")])
                write_json(folder / f"{number:03}", entry.model_dump(mode="json"))
            return segments

        distinct = [*dict.fromkeys(briefs)]
        with ThreadPoolExecutor(self.settings.concurrency) as pool:
            try:
                made = [*track(pool.map(plan, distinct), "Planning", len(distinct))]
            except BaseException:
                meter.stop(CancelledError())  # the requests in flight still reach the cache
                raise
        meter.raise_if_write_failed()
        plans = dict(zip(distinct, made, strict=True))
        return [plans[brief] for brief in briefs]

    def _ask(
        self, chat: "ChatClient | None", brief: Brief, accept: Callable[[Any], tuple[Segment, ...]]
    ) -> tuple[Segment, ...]:
        from labinstruct.llm.chat import image_part

        if not chat:
            return accept(load_object(SIMULATED, "The planner")(brief.instruction))
        jpeg, options = io.BytesIO(), self.settings.options
        read_photo(brief.photo).resize(brief.photo_size).save(jpeg, "JPEG", quality=90)
        photo = image_part(jpeg.getvalue(), self.settings.detail)
        if self.settings.reply_format == "json_schema":
            schema = Reply.model_json_schema()
            schema["properties"]["segments"] |= dict.fromkeys(
                ("minItems", "maxItems"), brief.segments
            )
            named = {"name": "plan", "schema": schema}
            options["response_format"] = {"type": "json_schema", "json_schema": named}
        messages = [
            {"role": "system", "content": ROLE},
            {"role": "user", "content": [photo, {"type": "text", "text": brief.text}]},
        ]
        usage = self.estimate(brief)
        return chat.ask(messages, lambda text: accept(extract_json(text)), usage, **options)

    def _folder(self, brief: Brief) -> Path:
        key = digest(brief.photo.read_bytes(), brief.text)
        return self.settings.cache_folder(self.out) / "plans" / key
