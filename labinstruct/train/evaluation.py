"""Evaluate a run's weights on its held-out tasks. Every rank makes the same calls."""

import logging
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from time import perf_counter

from labinstruct.distributed.torch_world import TorchWorld
from labinstruct.errors import RunStopped
from labinstruct.eval.routine import Survey, complete, survey
from labinstruct.models.adapter_files import adapter_fingerprint
from labinstruct.models.base import Generator
from labinstruct.models.pipeline_generator import PipelineGenerator
from labinstruct.reward.evaluator import Evaluator
from labinstruct.runs.folder import FINAL, SECOND_DEV, best_round, why_no_choice
from labinstruct.runs.metrics_file import MetricsFile
from labinstruct.train.checkpoint import Checkpoints
from labinstruct.train.failures import stop_if_too_many
from labinstruct.train.monitor.run_logger import RunLogger
from labinstruct.train.monitor.second_judge import SecondJudge
from labinstruct.train.plan import EvaluationPlan, Plan
from labinstruct.train.policy import Policy

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class HeldOutEvaluator:
    plan: Plan
    world: TorchWorld
    policy: Policy
    evaluator: Evaluator
    test_evaluator: Evaluator
    """It is `evaluator` too, unless the recipe names a test judge."""
    checkpoints: Checkpoints
    run_logger: RunLogger | None
    """Only the main rank has it."""
    second_judge: SecondJudge | None
    """Only the main rank has it, and only if the recipe names one."""

    def evaluate_round(self, round_: int, has_its_weights: bool) -> None:
        """Do what a round's evaluation still lacks. The policy may be past that round."""
        for planned in self.plan.evaluation_plans:
            splits, unscored = self.world.broadcast(partial(self._unfinished, round_, planned))
            if has_its_weights and splits:
                self._evaluate(round_, splits, to_generate=splits)
            elif splits:
                self._evaluate_earlier(round_, splits, unscored)

    def evaluate_chosen_round(self) -> None:
        """Give the round that dev chose the test scores that it lacks. Call it after the last."""
        run, final = self.plan.folder, self.plan.final
        if why := self.world.broadcast(partial(why_no_choice, run)):
            raise RunStopped(why)
        chosen = self.world.broadcast(partial(best_round, run))
        if chosen is None and self.world.is_main and any(map(run.alarms, run.saved_rounds)):
            logger.info("No round is chosen, because each has an alarm.")
        for split in ("test", FINAL) if final else ("test",):
            if chosen and not self.world.broadcast(partial(run.has_scores, chosen, split)):
                self._evaluate_earlier(chosen, [split], unscored=[split])
                if self.run_logger:
                    self.run_logger.write_report()
        if self.run_logger:
            self.run_logger.finish()

    def _unfinished(self, round_: int, planned: EvaluationPlan) -> tuple[list[str], list[str]]:
        """Return the round's splits unless all are fully judged, and those that need videos."""
        run, due = self.plan.folder, self.plan.splits_of(round_)
        splits = [
            split for split in planned.splits if split in due or run.has_scores(round_, split)
        ]
        judged = [*splits, SECOND_DEV] if self.second_judge and "dev" in splits else splits
        logged = MetricsFile(run.metrics)
        if all(run.has_scores(round_, s) and logged.is_fully_judged(round_, s) for s in judged):
            return [], []
        # A plan or a pick that failed may succeed now, unlike a video that the model refused.
        can_retry = planned.settings.stepwise and (not round_ or run.checkpoint(round_).exists())

        def needs_videos(split: str) -> bool:
            failed = run.evaluation(round_, split).glob("videos/**/video.failed")
            return not run.has_scores(round_, split) or (can_retry and any(failed))

        return splits, [*filter(needs_videos, splits)]

    def _evaluate_earlier(self, round_: int, splits: list[str], unscored: list[str]) -> None:
        """Generate the unscored splits with the round's own adapter, if that is still there."""
        initial, checkpoint = self.plan.recipe.lora.init, self.plan.folder.checkpoint(round_)
        if unscored and (round_ == 0 or self.world.broadcast(checkpoint.exists)):
            start, renames = Path(initial) if initial else None, self.plan.model.renames_loras
            with self.checkpoints.weights_of(round_, start, renames):
                self._evaluate(round_, splits, to_generate=unscored)
            return
        if unscored and self.world.is_main:
            logger.warning(
                f"Round {round_} has lost both its evaluation and its checkpoint."
                if "dev" in unscored
                else f"Round {round_} cannot get test scores, because its checkpoint is gone."
            )
        if scored := [split for split in splits if split not in unscored]:
            self._evaluate(round_, scored, to_generate=[])

    def _evaluate(self, round_: int, splits: list[str], to_generate: list[str]) -> None:
        """The splits share their settings. Of the others, only unjudged videos are judged again."""
        started, planned = perf_counter(), self.plan.evaluation_plan(splits[0])
        evaluations = {split: self.plan.evaluation(round_, split) for split in splits}
        generator = self._generator(round_, planned) if to_generate else None
        surveys: dict[str, Survey] = {}
        # Splits that share a judge are done together, so that no GPU waits between them.
        kinds = groupby(splits, lambda split: (self._evaluator_of(split), split in to_generate))
        for (evaluator, is_generated), own in kinds:
            source, seed = generator if is_generated else None, planned.settings.seed
            look = partial(
                survey,
                judge=evaluator.identity,
                generator=source,
                seed=seed,
                videos_may_be_deleted=not is_generated,  # for space, once a round is scored
            )
            found = {s: self.world.broadcast(partial(look, evaluations[s])) for s in own}
            complete([*found.values()], evaluator, source, self.world, picker=self.evaluator)
            surveys |= found
        self.world.barrier()
        if not self.run_logger:
            return

        results = {split: each.result() for split, each in surveys.items()}
        second_judge = self.second_judge if "dev" in splits else None
        if second_judge:
            evaluations[SECOND_DEV] = evaluations["dev"].second
            results[SECOND_DEV] = second_judge.judge(evaluations[SECOND_DEV], results["dev"])
        for split, result in results.items():
            if ("dev" if split == SECOND_DEV else split) in to_generate:
                reasons, where = list(result.unjudged.values()), f"round {round_}'s {split} set"
                stop_if_too_many(reasons, len(result.samples), where, self.plan.recipe.reward)
        # Dev's scores come last, because they make the round count as evaluated.
        for split in sorted(results, key=lambda split: split == "dev"):
            evaluations[split].save(results[split])
        extra = second_judge.compare(round_) if second_judge else {}
        extra["time/final_evaluation" if FINAL in splits else "time/evaluation"] = (
            perf_counter() - started
        )
        self.run_logger.evaluation(round_, results, extra)

    def _evaluator_of(self, split: str) -> Evaluator:
        return self.evaluator if split == "dev" else self.test_evaluator

    def _generator(self, round_: int, planned: EvaluationPlan) -> Generator:
        recipe, family = self.plan.recipe, self.policy.family
        adapter = self.plan.folder.checkpoint(round_) if round_ else recipe.lora.init
        name = self.world.broadcast(lambda: adapter_fingerprint(Path(adapter)) if adapter else None)
        pipeline = PipelineGenerator(
            planned.model, planned.settings, name, lambda: family, self.plan.loading
        )
        return self.plan.wrap(pipeline, planned)
