"""Compute an audit's results from its verdicts, and decide whether the judge passes."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Any

from labinstruct.analysis.statistics import wilson
from labinstruct.caveats import texts
from labinstruct.data.groups import source_of
from labinstruct.eval.audit_folder import ORIGINAL, REPEAT, judge_fingerprint
from labinstruct.eval.intervals import Interval, score_intervals
from labinstruct.eval.result import EvalResult, unjudged_in
from labinstruct.eval.samples import Sample
from labinstruct.eval.summary import Number
from labinstruct.migrations import AUDIT_FORMAT
from labinstruct.report.document import Cell, Document, Record, Table
from labinstruct.report.notes import judge_notes
from labinstruct.reward.judges import Identity
from labinstruct.tools.audit.controls import CONTROLS

MIN_CAUGHT = 0.8  # share of each control's clips that must score below their originals
MIN_ORIGINALS = 50  # mean Overall of the original clips
MAX_NOISE = 15  # mean change of Overall, in points, when a clip is judged again
MIN_JUDGED = 0.9  # share of the clips that must have verdicts, for each control


def overall(sample: Sample) -> float:
    # Rounded, because equal scores may have been multiplied in different orders.
    return round((sample.metrics or {})["overall"], 9)


def _interval_of_caught(pairs: list[tuple[Sample, Sample]]) -> Interval:
    caught = [overall(other) < overall(original) for original, other in pairs]
    sources = [source_of(original.task) for original, _ in pairs]
    if intervals := score_intervals([[100 * each] for each in caught], sources):
        [(low, high)] = intervals
        return low / 100, high / 100
    # These are too few sources to estimate a variance, so each counts as one clip.
    return wilson(fmean(caught), len(set(sources)))


@dataclass(frozen=True)
class AuditResults:
    variants: Mapping[str, EvalResult]
    """The result of each variant: the original, each control, and the repeat."""
    judge: Identity
    borrowed_from: Mapping[str, str]

    def pairs(self, variant: str) -> list[tuple[Sample, Sample]]:
        """Pair each original with its variant, for the clips where both were judged."""
        both = zip(self.variants[ORIGINAL].samples, self.variants[variant].samples, strict=True)
        return [(original, other) for original, other in both if original.metrics and other.metrics]

    def not_lower(self, variant: str) -> list[tuple[Sample, Sample]]:
        """Return the pairs in which the judge did not score the variant below the original."""
        return [(a, b) for a, b in self.pairs(variant) if overall(b) >= overall(a)]

    @cached_property
    def controls(self) -> dict[str, dict[str, Any]]:
        return {name: self._against_originals(name) for name in CONTROLS}

    @cached_property
    def noise(self) -> dict[str, Any]:
        """How much the verdicts change when the same clips are judged a second time."""
        pairs = self.pairs(REPEAT)
        changes = [abs(overall(a) - overall(b)) for a, b in pairs]
        answers = (zip(a.answers, b.answers, strict=True) for a, b in pairs)
        flips = [a.verdict is not b.verdict for each in answers for a, b in each]
        return {
            "judged": len(pairs),
            "lower": self._against_originals(REPEAT)["caught"],
            "mean_change": fmean(changes) if pairs else None,
            "changed_items": fmean(flips) if pairs else None,
        }

    @property
    def originals(self) -> Number:
        return self.variants[ORIGINAL].views["pooled"].number()

    @property
    def unjudged(self) -> dict[str, str]:
        return unjudged_in([replace(result, name=name) for name, result in self.variants.items()])

    @cached_property
    def shortfall(self) -> str | None:
        """Why there are too few verdicts to pass or fail the judge, if that is so."""
        if not any(result.judged for result in self.variants.values()):
            return "nothing was judged"
        clips = len(self.variants[ORIGINAL].tasks)
        judged = min(each["judged"] for each in (*self.controls.values(), self.noise))
        if judged < MIN_JUDGED * clips:
            return f"one control has verdicts for only {judged} of {clips} clips"
        return None

    @property
    def outcome(self) -> str:
        if self.shortfall:
            return "unfinished"
        return "failed" if self.faults else "passed"

    @cached_property
    def faults(self) -> list[str]:
        """The reasons why the judge does not pass. The list is empty if it passes."""
        if self.shortfall:
            return [self.shortfall]
        missed = [name for name, found in self.controls.items() if found["caught"] < MIN_CAUGHT]
        faults = []
        if missed:
            names = ", ".join(missed)
            faults.append(f"it catches fewer than {MIN_CAUGHT:.0%} of the clips for {names}")
        if (self.originals.value or 0) < MIN_ORIGINALS:
            faults.append(f"the originals score below {MIN_ORIGINALS}")
        if self.noise["mean_change"] > MAX_NOISE:
            faults.append(f"judging again changes a score by more than {MAX_NOISE} points")
        return faults

    def document(self) -> Document:
        result = self.variants[ORIGINAL]
        notes = [
            *self._conclusion(),
            *texts(result.judge_caveats),
            "A corrupted clip is caught if it scores below its original. To pass, the judge must "
            f"catch {MIN_CAUGHT:.0%} of the clips for each control, give the originals a mean of "
            f"{MIN_ORIGINALS} or more, and change its scores by at most {MAX_NOISE} points on "
            "average when it judges them again.",
            "Brackets show 95 % confidence intervals. Clips are clustered by source video.",
            *judge_notes(result.judges),
        ]
        json = {
            "format": AUDIT_FORMAT,
            "judge": self.judge.model_dump(),
            "judge_fingerprint": judge_fingerprint(self.judge),
            "passed": not self.faults,
            "outcome": self.outcome,
            "faults": self.faults,
            "clips": len(result.tasks),
            "controls": self.controls,
            "originals": {"overall": self.originals.value, "interval": self.originals.interval},
            "noise": self.noise,
            "thresholds": {"caught": MIN_CAUGHT, "originals": MIN_ORIGINALS, "noise": MAX_NOISE},
            "borrowed_from": self.borrowed_from,
            "unjudged": self.unjudged,
            "notes": notes,
        }
        records: list[Record] = [
            {"control": name} | {key: found[key] for key in ("caught", "judged", "overall")}
            for name, found in self.controls.items()
        ]
        return Document(json, records, [self._controls_table(), self._originals_table()], notes)

    def _conclusion(self) -> list[str]:
        if self.shortfall:
            notes = [f"The audit is unfinished, because {self.shortfall}."]
        elif self.faults:
            notes = [f"The judge fails: {'; '.join(self.faults)}."]
        else:
            notes = ["The judge passes."]
        if reasons := Counter(self.unjudged.values()):
            [(reason, _)] = reasons.most_common(1)
            notes.append(f"Unjudged clips: {reasons.total()}. The most common reason: {reason}")
        return notes

    def _against_originals(self, variant: str) -> dict[str, Any]:
        pairs = self.pairs(variant)
        not_caught = [original.task.id for original, _ in self.not_lower(variant)]
        caught = 1 - len(not_caught) / len(pairs) if pairs else None
        return {
            "caught": None if caught is None else round(caught, 9),
            "interval": _interval_of_caught(pairs) if pairs else None,
            "judged": len(pairs),
            "overall": fmean(overall(other) for _, other in pairs) if pairs else None,
            "not_caught": not_caught,
        }

    def _controls_table(self) -> Table:
        rows: list[list[Cell]] = [
            [
                name,
                Number(found["caught"], found["interval"], ".0%"),
                Number(found["overall"]),
                f"{found['judged']}/{len(self.variants[name].tasks)}",
            ]
            for name, found in self.controls.items()
        ]
        return Table("Corrupted clips", ["", "Caught", "Overall", "Judged"], rows)

    def _originals_table(self) -> Table:
        rows: list[list[Cell]] = [
            ["Mean Overall", self.originals],
            ["Judged again: mean change in points", Number(self.noise["mean_change"])],
            ["Judged again: clips that score lower", Number(self.noise["lower"], style=".0%")],
            [
                "Judged again: answers that changed",
                Number(self.noise["changed_items"], style=".1%"),
            ],
        ]
        return Table("Original clips", ["", "Value"], rows)
