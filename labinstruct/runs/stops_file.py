"""A run's stops.json: why it stopped, which keys were then changed, and what was overruled."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, TypeAlias

from labinstruct.caveats import Caveat, label, overruled
from labinstruct.files import write_json
from labinstruct.schema import Record, read_record

FORMAT = 1
STOPS = "stops.json"

Outcome: TypeAlias = Literal["stopped", "ended", "overruled"]
"""A run has `ended` if it had nothing left to learn."""


class Stop(Record):
    key: str
    """The recipe key that overrules it."""
    outcome: Outcome
    step: int
    """The number of steps that the run had taken."""
    round: int
    """The round of the next step."""
    reason: str
    changes: tuple[str, ...] = ()
    """The keys with which the run was resumed."""

    @property
    def text(self) -> str:
        if self.outcome == "overruled":
            return f"{self.reason} The run went on, although {self.key} would have stopped it."
        resumed = f" It was resumed, and {'; '.join(self.changes)}." if self.changes else ""
        return f"{self.reason} The run {self.outcome} after step {self.step}.{resumed}"


class StoredStops(Record):
    format: int = FORMAT
    stops: list[Stop]


class StopsFile:
    def __init__(self, run: Path) -> None:
        self._path = run / STOPS
        self.stops = (
            read_record(StoredStops, self._path, FORMAT).stops if self._path.exists() else []
        )

    @property
    def counted_from(self) -> int:
        """The steps up to this one were taken with other keys, and say nothing of today's."""
        return max((stop.step for stop in self.stops if stop.changes), default=0)

    def has_ended_at(self, step: int) -> bool:
        """Say whether the run ended after this step, because its rollouts pass every item."""
        return any(stop.step == step and stop.outcome == "ended" for stop in self.stops)

    def holds_at(self, step: int) -> bool:
        """Say whether the run stopped after this step."""
        return any(stop.step == step and stop.outcome != "overruled" for stop in self.stops)

    def caveats(self, round_: int) -> list[Caveat]:
        """Return what a reader of this round's scores must know."""
        earlier = [stop for stop in self.stops if stop.round <= round_]
        steps = dict.fromkeys(stop.step for stop in earlier if stop.changes)
        return [
            *(label(f"other keys after step {step}") for step in steps),
            *(overruled(stop.text) for stop in earlier if stop.outcome == "overruled"),
        ]

    def add(self, new: Stop) -> bool:
        """Return whether it is new. A key is recorded as overruled only once."""
        alike = (stop for stop in self.stops if (stop.key, stop.outcome) == (new.key, new.outcome))
        if any(new.outcome == "overruled" or stop.step == new.step for stop in alike):
            return False
        self._write([*self.stops, new])
        return True

    def resume(self, step: int, round_: int, changes: Sequence[str]) -> None:
        """Record the keys changed at the latest stop. Any steps after `step` are taken again."""
        stops = list(self.stops)
        if changes:
            last = max(n for n, stop in enumerate(stops) if stop.outcome != "overruled")
            known = dict.fromkeys([*stops[last].changes, *changes])
            stops[last] = stops[last].model_copy(update={"changes": tuple(known)})
        self._write(
            [
                stop
                if stop.step <= step
                else stop.model_copy(update={"step": step, "round": round_})
                for stop in stops
                if stop.step <= step or stop.changes
            ]
        )

    def _write(self, stops: list[Stop]) -> None:
        if stops != self.stops:
            write_json(self._path, StoredStops(stops=stops).model_dump(mode="json"))
            self.stops = stops
