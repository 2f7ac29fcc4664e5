"""Count a whole run's videos and its requests to the judge, without loading weights."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, Self

from labinstruct.caveats import texts
from labinstruct.eval.forecast import Forecast
from labinstruct.llm.usage import Usage
from labinstruct.runs.folder import SECOND_JUDGE
from labinstruct.train.curriculum import tasks_of_run
from labinstruct.train.plan import Plan


@dataclass(frozen=True)
class Workload:
    plan: Plan
    training: Forecast
    evaluation: Forecast
    second: Forecast | None
    """The forecast for the second judge, which has its own prices."""

    @classmethod
    def of(cls, plan: Plan) -> Self:
        recipe, judge = plan.recipe, plan.recipe.judge.identity()
        training, evaluation = (Forecast(recipe.judge, judge, plan.folder.path) for _ in range(2))
        groups = Counter(task.id for task in tasks_of_run(plan))
        for task in plan.training_tasks:
            if videos := groups[task.id] * recipe.rollout.group_size:
                training.add_planned(task, plan.rollout_params(task), videos)
        videos = (recipe.train.rounds + 1) * recipe.eval.samples
        for task in plan.held_out_tasks:
            evaluation.add_planned(task, plan.evaluation_params(task), videos)
        second = None
        if recipe.second_judge:
            second = Forecast(
                recipe.second_judge, recipe.second_judge.identity(), plan.folder.path / SECOND_JUDGE
            )
            for task in plan.held_out["dev"]:
                second.add_planned(task, plan.evaluation_params(task), videos)
        return cls(plan, training, evaluation, second)

    @property
    def usage(self) -> Usage:
        return self.training.usage + self.evaluation.usage

    @property
    def evaluation_share(self) -> dict[str, float]:
        return {
            "requests": self.evaluation.usage.requests / self.usage.requests,
            "tokens": self.evaluation.usage.tokens / self.usage.tokens,
        }

    def to_json(self) -> dict[str, Any]:
        judge, second = self.plan.recipe.judge, self.plan.recipe.second_judge
        return {
            "steps": self.plan.steps,
            "rollouts": self.training.videos,
            "evaluation_videos": self.evaluation.videos,
            **judge.to_record(self.usage),
            "training": judge.to_record(self.training.usage),
            "evaluation": judge.to_record(self.evaluation.usage),
            "second_judge": second.to_record(self.second.usage) if second and self.second else None,
            "evaluation_share": self.evaluation_share,
        }

    @property
    def notes(self) -> list[str]:
        notes = ["One trial request, retries and a model's hidden reasoning are not included."]
        if cap := self.plan.recipe.judge.exceeded_by(self.usage):
            notes.append(f"This estimate exceeds judge.{cap}, so the run would stop early.")
        if self.plan.folder.latest.exists():
            notes.append("These numbers include the steps that the run has already taken.")
        return [*notes, *texts(self.plan.caveats), *self.plan.warnings()]

    def __str__(self) -> str:
        describe, share = self.plan.recipe.judge.describe, self.evaluation_share
        lines = [
            f"Training: {self.training.videos:,} rollouts in {self.plan.steps:,} steps.",
            f"Evaluation: {self.evaluation.videos:,} videos, "
            f"in rounds 0 to {self.plan.recipe.train.rounds}.",
            f"The judge: {describe(self.usage)}.",
            f"Evaluation's share: {share['requests']:.0%} of the requests and "
            f"{share['tokens']:.0%} of the tokens.",
        ]
        if self.second and (second := self.plan.recipe.second_judge):
            lines.append(f"The second judge adds {second.describe(self.second.usage)}.")
        return "\n".join(lines)
