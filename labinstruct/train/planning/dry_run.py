"""`--dry-run`: a plan that needs no data yet, and a rehearsal that may be impossible."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

from labinstruct.eval.evaluation import Evaluation
from labinstruct.eval.forecast import Forecast
from labinstruct.models.base import Generator
from labinstruct.models.hosted.generator import HostedGenerator
from labinstruct.progress import console, printable
from labinstruct.reward.judges.settings import JudgeSettings
from labinstruct.train.config import Recipe
from labinstruct.train.plan import Plan
from labinstruct.train.planning.assumptions import Assumptions
from labinstruct.train.planning.hardware import Hardware
from labinstruct.train.planning.workload import Workload

if TYPE_CHECKING:
    from labinstruct.models.pipeline_generator import PipelineGenerator
    from labinstruct.train.planning.projection import Projection


def plan_with(assumptions: Assumptions, recipe: Recipe, out: Path, allow_leaks: bool) -> Plan:
    model = (recipe.model.path, recipe.model.revision, recipe.model.family)
    filled = {
        "rollout": assumptions.negative_prompt(recipe.rollout, *model),
        "eval": assumptions.negative_prompt(recipe.eval, *model),
    }
    recipe = recipe.model_copy(update=filled)
    return Plan.of(recipe, out, allow_leaks, assumptions.splits(recipe))


@dataclass(frozen=True)
class Rehearsed:
    projection: "Projection | None" = None
    notes: list[str] = field(default_factory=list)

    @classmethod
    def attempt(cls, project: Callable[[], "Projection"]) -> Self:
        try:
            with console.status("Rehearsing"), warnings.catch_warnings(action="ignore"):
                projection = project()
        except Exception as error:  # a library may raise anything, and the rest is still of use
            reason = printable(f"{type(error).__name__}: {error}")[:400].rstrip(".")
            return cls(
                notes=[
                    f"This model could not be rehearsed ({reason}). Its memory and hours are "
                    "unconfirmed: measure them with train --smoke."
                ]
            )
        return cls(projection, list(projection.notes))

    def beside(self, bill: Workload | Forecast, notes: list[str]) -> tuple[dict[str, Any], str]:
        """The whole dry run, as JSON and as text."""
        notes = notes + self.notes
        figures = self.projection.to_json() if self.projection else None
        lines = [str(part) for part in (bill, self.projection) if part]
        document = bill.to_json() | {"rehearsal": figures, "notes": notes}
        return document, "\n".join([*lines, *map(printable, notes)])


def rehearsed_training(plan: Plan, hardware: Hardware) -> Rehearsed:
    from labinstruct.train.planning.projection import project_training  # loads torch

    return Rehearsed.attempt(lambda: project_training(plan, hardware))


def rehearsed_evaluation(
    generator: Generator,
    lora: Path | None,
    evaluation: Evaluation,
    judge: JudgeSettings,
    hardware: Hardware,
) -> Rehearsed:
    if isinstance(generator, HostedGenerator):
        return Rehearsed()
    from labinstruct.train.planning.projection import project_evaluation  # loads torch

    local = cast("PipelineGenerator", generator)
    return Rehearsed.attempt(lambda: project_evaluation(local, lora, evaluation, judge, hardware))
