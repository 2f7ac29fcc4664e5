"""A run's metrics.jsonl, which has one row for each step and one for each evaluated round."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import TypeAlias

from labinstruct.errors import InputError
from labinstruct.eval.summary import VIEWS
from labinstruct.files import write_text

Row: TypeAlias = dict[str, float]


class MetricsFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        # What follows the last line break is a row that was cut off as it was written.
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        try:
            self.rows: list[Row] = [json.loads(line) for line in lines if line.strip()]
        except ValueError as error:
            raise InputError(f"{path} has a row that is not JSON ({error}). Remove it.") from None

    def evaluation(self, round_: int) -> Row | None:
        return next((r for r in self.rows if r["round"] == round_ and _has_scores(r)), None)

    @property
    def last_step(self) -> int:
        return int(max((row["step"] for row in self.rows), default=0))

    def is_fully_judged(self, round_: int, split: str) -> bool:
        return (self.evaluation(round_) or {}).get(f"{split}/judge_failures") == 0

    def describe_gap(self, steps_taken: int) -> str | None:
        logged = {row["step"] for row in steps_in(self.rows)}
        if missing := set(range(1, steps_taken + 1)) - logged:
            return (
                f"{self._path.name} has lost the rows of {len(missing)} of {steps_taken} steps. "
                "The training curves have a gap, but the weights and the scores are intact."
            )
        return None

    def rewind(self, step: int) -> None:
        """Forget the steps after the checkpoint: they will be taken again."""
        self.rows = [row for row in self.rows if row["step"] <= step]
        self._rewrite()

    def add(self, row: Row) -> None:
        """Later scores of a round go into its row, and replace those of the same split."""
        if _has_scores(row) and (earlier := self.evaluation(int(row["round"]))):
            splits = [key.removesuffix("/judged") for key in row if key.endswith("/judged")]
            groups = (*VIEWS, "discipline", "domain")
            replaced = tuple(f"{split}/{group}/" for split in splits for group in groups)
            for key in [key for key in earlier if key.startswith(replaced)]:
                del earlier[key]
            earlier.update(row)
            self._rewrite()
            return
        self.rows.append(row)
        with self._path.open("a", encoding="utf-8") as file:
            file.write(_line(row))

    def _rewrite(self) -> None:
        write_text(self._path, "".join(map(_line, self.rows)))


def steps_in(rows: Iterable[Row]) -> list[Row]:
    return [row for row in rows if any(key.startswith("train/") for key in row)]


def has_rewards(rows: Iterable[Row]) -> bool:
    """Supervised training has none."""
    return any("train/reward" in row for row in rows)


def seconds_of(step: Row) -> float:
    return sum(step.get(f"time/{phase}", 0) for phase in ("rollout", "judge", "update"))


def _has_scores(row: Row) -> bool:
    return any(key.endswith("/judged") for key in row)


def _line(row: Row) -> str:
    return json.dumps(row, allow_nan=False) + "\n"
