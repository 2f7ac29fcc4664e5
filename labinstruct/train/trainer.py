"""The training loop."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

from labinstruct.distributed.torch_world import TorchWorld
from labinstruct.errors import RunStopped
from labinstruct.models.adapter_files import adapter_fingerprint
from labinstruct.models.pipeline_generator import PipelineGenerator
from labinstruct.reward.evaluator import Evaluator
from labinstruct.signals import sigterm_deferred
from labinstruct.train.checkpoints import Checkpoints
from labinstruct.train.curriculum import Curriculum
from labinstruct.train.journal import RunLogger
from labinstruct.train.learner import Learner
from labinstruct.train.metrics import evaluation_metrics, rollout_metrics
from labinstruct.train.plan import Plan
from labinstruct.train.policy import Policy
from labinstruct.train.rollout import Rollouts
from labinstruct.train.second_opinion import SECOND_DEV, SecondOpinion, second_evaluation


@dataclass(frozen=True)
class Trainer:
    plan: Plan
    world: TorchWorld
    policy: Policy
    evaluator: Evaluator
    curriculum: Curriculum
    learner: Learner
    checkpoints: Checkpoints
    run_logger: RunLogger | None
    """On the main process."""
    second_opinion: SecondOpinion | None
    """There too, if the recipe names a second judge."""

    def run(self, steps_taken: int, fully_judged: set[int]) -> None:
        """Round 0 has no steps: it is the evaluation of the model as it came."""
        settings = self.plan.recipe.train
        for round_ in range(settings.rounds + 1):
            last_step = round_ * settings.steps_per_round
            while steps_taken < last_step:
                steps_taken += 1
                self._step(round_, steps_taken)

            weights_are_this_rounds = steps_taken == last_step
            if weights_are_this_rounds and round_:
                self._save_round(round_, last_step)
            if round_ not in fully_judged:
                self._evaluate(round_, last_step, can_generate=weights_are_this_rounds)
            if self.run_logger and weights_are_this_rounds:
                self.run_logger.report()
                self.checkpoints.prune(settings.keep_checkpoints)
                self._stop_at_alarm(round_)

    def _step(self, round_: int, step: int) -> None:
        rollouts = Rollouts(self.plan, self.policy, self.world, self.evaluator)
        tasks = self.curriculum.draw(step)
        started = perf_counter()

        groups = rollouts.of_step(round_, step, tasks)
        rolled_out = perf_counter()

        results = rollouts.results(groups)
        videos = len(tasks) * self.plan.recipe.rollout.group_size
        self._stop_if_too_many([why for r in results for why in r.failures], videos, f"step {step}")
        judged = perf_counter()

        learned = self.learner.learn(groups, results)
        for task, result in zip(tasks, results, strict=True):
            self.curriculum.note(task, disagreed=result.has_signal)
        updated = perf_counter()

        with sigterm_deferred():
            if self.run_logger:
                self.run_logger.step(
                    {"round": round_, "step": step, "train/rollouts": step * videos}
                    | rollout_metrics(results)
                    | {f"train/{name}": value for name, value in learned.items()}
                    | {"time/rollout": rolled_out - started, "time/judge": judged - rolled_out}
                    | {"time/update": updated - judged}
                )
                self.checkpoints.save_latest(step)
            rollouts.prune(groups)

    def _save_round(self, round_: int, step: int) -> None:
        if self.world.is_main and not self.plan.folder.checkpoint(round_).exists():
            self.checkpoints.save_round(round_, step)

    def _evaluate(self, round_: int, step: int, can_generate: bool) -> None:
        """For a round that training has left behind, only ask again about unjudged videos."""
        started, settings = perf_counter(), self.plan.recipe.eval
        evaluations = {split: self.plan.evaluation(round_, split) for split in self.plan.held_out}
        if can_generate:
            generator = self._generator(round_)
            for own in [whole.share(self.world, generator) for whole in evaluations.values()]:
                own.run(generator, self.evaluator, settings.seed)
        elif self.world.is_main:
            for whole in evaluations.values():
                whole.judge_the_unjudged(self.evaluator)
        self.world.barrier()
        if not self.run_logger:
            return

        boards = {split: evaluation.scoreboard() for split, evaluation in evaluations.items()}
        if self.second_opinion:
            evaluations[SECOND_DEV] = second_evaluation(self.plan, round_)
            boards[SECOND_DEV] = self.second_opinion.judge(round_)
        for split, board in boards.items() if can_generate else ():
            reasons = list(board.unjudged.values())
            self._stop_if_too_many(reasons, len(board.samples), f"round {round_}'s {split} set")
        for split, board in boards.items():
            evaluations[split].save(board)
        row = {"round": round_, "step": step} | evaluation_metrics(boards)
        if self.second_opinion:
            row |= self.second_opinion.compare(round_)
        self.run_logger.evaluation(row | {"time/evaluation": perf_counter() - started}, boards)

    def _generator(self, round_: int) -> PipelineGenerator:
        recipe, family = self.plan.recipe, self.policy.family
        adapter = self.plan.folder.checkpoint(round_) if round_ else recipe.lora.init
        name = self.world.broadcast(lambda: adapter_fingerprint(Path(adapter)) if adapter else None)
        return PipelineGenerator(self.plan.model, recipe.eval, name, lambda: family, recipe.model)

    def _stop_at_alarm(self, round_: int) -> None:
        recipe, alarms = self.plan.recipe, self.plan.folder.alarms(round_)
        if alarms and recipe.alarm.stop and round_ < recipe.train.rounds:
            raise RunStopped(f"{alarms[0]} To go on all the same, pass --alarm.stop false.")

    def _stop_if_too_many(self, failures: Sequence[str], videos: int, where: str) -> None:
        limit = self.plan.recipe.reward.max_failure_share
        if len(failures) / videos > limit:
            raise RunStopped(
                f"{len(failures)} of {videos} videos in {where} have no verdicts, which is "
                f"over reward.max_failure_share ({limit:g}). The first reason: {failures[0]}. "
                "Mend that, and run the same command again."
            )
