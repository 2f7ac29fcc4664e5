"""Count a whole run's videos and its requests to the judge, without loading weights."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, Self

from labinstruct.eval.forecast import Forecast
from labinstruct.llm.usage import Usage
from labinstruct.runs.folder import FINAL, SECOND_JUDGE, TEST_JUDGE
from labinstruct.train.base_evaluation import reused_splits
from labinstruct.train.curriculum import tasks_of_run
from labinstruct.train.plan import EvaluationPlan, Plan


def evaluations_of(plan: Plan) -> list[tuple[EvaluationPlan, int]]:
    """Return each set of splits that the run generates together, and how many times it does."""
    by_round = [plan.splits_of(round_) for round_ in range(plan.recipe.train.rounds + 1)]
    # Dev may choose a round that has no test scores, so the count allows for that.
    chosen = [FINAL] if all("test" in splits for splits in by_round) else ["test", FINAL]
    reused = reused_splits(plan)
    by_round[0] = [split for split in by_round[0] if split not in reused]
    counted = []
    for planned in plan.evaluation_plans:
        together = Counter(
            tuple(split for split in planned.splits if split in splits)
            for splits in [*by_round, chosen]
        )
        counted += [(planned.only(splits), times) for splits, times in together.items() if splits]
    return counted


@dataclass(frozen=True)
class Workload:
    plan: Plan
    training: Forecast
    evaluation: Forecast
    second: Forecast | None
    """The forecast for the second judge, which has its own prices."""
    test: Forecast | None
    """The same for the test judge. `evaluation` then holds only dev."""

    @classmethod
    def of(cls, plan: Plan) -> Self:
        recipe, judge = plan.recipe, plan.recipe.judge.identity()
        training, evaluation = (Forecast(recipe.judge, judge, plan.folder.path) for _ in range(2))
        groups = Counter(task.id for task in tasks_of_run(plan) if not recipe.is_supervised)
        for task in plan.training_tasks:
            if videos := groups[task.id] * recipe.rollout.group_size:
                training.add_planned(task, plan.rollout_params(task), videos)
        test = None
        if settings := recipe.test_judge:
            test = Forecast(settings, settings.identity(), plan.folder.path / TEST_JUDGE)
        for planned, times in evaluations_of(plan):
            videos = times * planned.settings.samples
            for split, tasks in planned.splits.items():
                forecast = test if test and split != "dev" else evaluation
                for task in tasks:
                    forecast.add_planned(task, planned.params(task), videos)
        second = None
        if recipe.second_judge:
            second = Forecast(
                recipe.second_judge, recipe.second_judge.identity(), plan.folder.path / SECOND_JUDGE
            )
            videos = (recipe.train.rounds + 1) * recipe.eval.samples
            for task in plan.held_out["dev"]:
                second.add_planned(task, plan.evaluation_params(task), videos)
        return cls(plan, training, evaluation, second, test)

    @property
    def usage(self) -> Usage:
        return self.training.usage + self.evaluation.usage

    @property
    def evaluation_videos(self) -> int:
        return self.evaluation.videos + (self.test.videos if self.test else 0)

    @property
    def final_videos(self) -> int:
        """How many of the evaluation's videos have the settings of [final_eval]."""
        return sum(
            times * planned.settings.samples * len(planned.splits.get(FINAL, ()))
            for planned, times in evaluations_of(self.plan)
        )

    @property
    def evaluation_share(self) -> dict[str, float]:
        return {
            "requests": self.evaluation.usage.requests / self.usage.requests,
            "tokens": self.evaluation.usage.tokens / self.usage.tokens,
        }

    def to_json(self) -> dict[str, Any]:
        recipe = self.plan.recipe
        judge, second, test = recipe.judge, recipe.second_judge, recipe.test_judge
        return {
            "steps": self.plan.steps,
            "rollouts": self.training.videos,
            "evaluation_videos": self.evaluation_videos,
            "final_evaluation_videos": self.final_videos,
            **judge.to_record(self.usage),
            "training": judge.to_record(self.training.usage),
            "evaluation": judge.to_record(self.evaluation.usage),
            "second_judge": second.to_record(self.second.usage) if second and self.second else None,
            "test_judge": test.to_record(self.test.usage) if test and self.test else None,
            "evaluation_share": self.evaluation_share,
        }

    @property
    def notes(self) -> list[str]:
        notes = ["One trial request, retries and a model's hidden reasoning are not included."]
        if cap := self.plan.recipe.judge.exceeded_by(self.usage):
            notes.append(f"This estimate exceeds judge.{cap}, so the run would stop early.")
        test = self.plan.recipe.test_judge
        if test and self.test and (cap := test.exceeded_by(self.test.usage)):
            notes.append(f"This estimate exceeds test_judge.{cap}, so the run would stop early.")
        if self.plan.folder.latest.exists():
            notes.append("These numbers include the steps that the run has already taken.")
        if self.plan.recipe.eval.reuse_base:
            notes.append("The videos that eval.reuse_base provides are not included.")
        return [*notes, *self.plan.notes, *self.plan.warnings()]

    def __str__(self) -> str:
        describe, share = self.plan.recipe.judge.describe, self.evaluation_share
        final = f" The final evaluation makes {self.final_videos:,} of them."
        lines = [
            f"Training: {self.training.videos:,} rollouts in {self.plan.steps:,} steps.",
            f"Evaluation: {self.evaluation_videos:,} videos, "
            f"in rounds 0 to {self.plan.recipe.train.rounds}.{final if self.plan.final else ''}",
            f"The judge: {describe(self.usage)}.",
            f"Evaluation's share: {share['requests']:.0%} of the requests and "
            f"{share['tokens']:.0%} of the tokens.",
        ]
        if self.second and (second := self.plan.recipe.second_judge):
            lines.append(f"The second judge adds {second.describe(self.second.usage)}.")
        if self.test and (test := self.plan.recipe.test_judge):
            lines.append(f"The test judge adds {test.describe(self.test.usage)}.")
        return "\n".join(lines)
