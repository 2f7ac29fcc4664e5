"""Compute an audit's results from its verdicts, and decide whether the judge passes."""

from collections import Counter
from collections.abc import Mapping, Sequence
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
from labinstruct.eval.summary import MAX_POINTS_OPEN, Number
from labinstruct.migrations import AUDIT_FORMAT
from labinstruct.report.document import Cell, Document, Record, Table
from labinstruct.report.notes import judge_notes
from labinstruct.reward.judges import Identity
from labinstruct.tools.audit.controls import CONTROLS

MIN_CAUGHT = 0.8  # share of each control's clips that must score below their originals
MIN_ORIGINALS = 50  # mean Overall of the original clips
MAX_NOISE = 15  # mean change of Overall, in points, when a clip is judged again


def overall(sample: Sample) -> float:
    # Rounded, because equal scores may have been multiplied in different orders.
    return round((sample.metrics or {})["overall"], 9)


def _mean(values: Sequence[float], planned: int, most: float, style: str = ".1f") -> Number:
    """The bounds count each missing value as 0, and as `most`. Wide bounds leave no mean."""
    low, open_share = sum(values) / planned, 1 - len(values) / planned
    is_settled = round(100 * open_share, 9) <= MAX_POINTS_OPEN
    bounds = round(low, 9), round(low + most * open_share, 9)
    return Number(round(fmean(values), 9) if is_settled else None, None, style, bounds)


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

    def caught(self, variant: str) -> Number:
        """The share of the clips that score below their originals."""
        pairs = self.pairs(variant)
        share = _mean([overall(b) < overall(a) for a, b in pairs], self.clips, 1, ".0%")
        return share if share.value is None else replace(share, interval=_interval_of_caught(pairs))

    def score(self, variant: str) -> Number:
        samples = self.variants[variant].samples
        return _mean([overall(sample) for sample in samples if sample.metrics], self.clips, 100)

    @property
    def clips(self) -> int:
        return len(self.variants[ORIGINAL].tasks)

    @property
    def originals(self) -> Number:
        return self.variants[ORIGINAL].views["pooled"].number()

    @property
    def mean_change(self) -> Number:
        """How much a score changes when the same clip is judged a second time."""
        return _mean([abs(overall(a) - overall(b)) for a, b in self.pairs(REPEAT)], self.clips, 100)

    @property
    def changed_items(self) -> Number:
        answers = (zip(a.answers, b.answers, strict=True) for a, b in self.pairs(REPEAT))
        flips = [a.verdict is not b.verdict for each in answers for a, b in each]
        items = sum(len(task.checklist) for task in self.variants[ORIGINAL].tasks)
        return _mean(flips, items, 1, ".1%")

    @property
    def unjudged(self) -> dict[str, str]:
        return unjudged_in([replace(result, name=name) for name, result in self.variants.items()])

    @cached_property
    def shortfall(self) -> str | None:
        """Why there are too few verdicts to pass or fail the judge, if that is so."""
        if not any(result.judged for result in self.variants.values()):
            return "nothing was judged"
        if self._faults(at_worst=True) and not self._faults(at_worst=False):
            return "the unjudged clips decide whether the judge passes"
        return None

    @property
    def outcome(self) -> str:
        if self.shortfall:
            return "unfinished"
        return "failed" if self.faults else "passed"

    @cached_property
    def faults(self) -> list[str]:
        """The reasons why the judge does not pass. The list is empty if it passes."""
        return [self.shortfall] if self.shortfall else self._faults(at_worst=False)

    def _faults(self, at_worst: bool) -> list[str]:
        """With every unjudged clip counted against the judge, or else in its favour."""

        def bound(number: Number, upper: bool) -> float:
            assert number.bounds
            return number.bounds[upper]

        missed = [name for name in CONTROLS if bound(self.caught(name), not at_worst) < MIN_CAUGHT]
        faults = []
        if missed:
            names = ", ".join(missed)
            faults.append(f"it catches fewer than {MIN_CAUGHT:.0%} of the clips for {names}")
        if bound(self.score(ORIGINAL), not at_worst) < MIN_ORIGINALS:
            faults.append(f"the originals score below {MIN_ORIGINALS}")
        if bound(self.mean_change, at_worst) > MAX_NOISE:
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
        controls = {name: self._control_to_json(name) for name in CONTROLS}
        json = {
            "format": AUDIT_FORMAT,
            "judge": self.judge.model_dump(),
            "judge_fingerprint": judge_fingerprint(self.judge),
            "passed": not self.faults,
            "outcome": self.outcome,
            "faults": self.faults,
            "clips": self.clips,
            "controls": controls,
            "originals": {
                "overall": self.originals.value,
                "interval": self.originals.interval,
                "bounds": self.score(ORIGINAL).bounds,
            },
            "noise": {
                "judged": len(self.pairs(REPEAT)),
                "lower": self.caught(REPEAT).value,
                "mean_change": self.mean_change.value,
                "bounds": self.mean_change.bounds,
                "changed_items": self.changed_items.value,
            },
            "thresholds": {"caught": MIN_CAUGHT, "originals": MIN_ORIGINALS, "noise": MAX_NOISE},
            "borrowed_from": self.borrowed_from,
            "unjudged": self.unjudged,
            "notes": notes,
        }
        records: list[Record] = [
            {"control": name} | {key: found[key] for key in ("caught", "judged", "overall")}
            for name, found in controls.items()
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

    def _control_to_json(self, name: str) -> dict[str, Any]:
        caught = self.caught(name)
        return {
            "caught": caught.value,
            "interval": caught.interval,
            "bounds": caught.bounds,
            "judged": len(self.pairs(name)),
            "overall": self.score(name).value,
            "not_caught": [original.task.id for original, _ in self.not_lower(name)],
        }

    def _controls_table(self) -> Table:
        rows: list[list[Cell]] = [
            [name, self.caught(name), self.score(name), f"{len(self.pairs(name))}/{self.clips}"]
            for name in CONTROLS
        ]
        return Table("Corrupted clips", ["", "Caught", "Overall", "Judged"], rows)

    def _originals_table(self) -> Table:
        rows: list[list[Cell]] = [
            ["Mean Overall", self.originals],
            ["Judged again: mean change in points", self.mean_change],
            ["Judged again: clips that score lower", self.caught(REPEAT)],
            ["Judged again: answers that changed", self.changed_items],
        ]
        return Table("Original clips", ["", "Value"], rows)
