"""The training loop. A round is some steps, a checkpoint, and an evaluation of dev and test."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

from labinstruct.distributed.torch_world import TorchWorld
from labinstruct.errors import RunStopped
from labinstruct.models.adapter_files import adapter_fingerprint
from labinstruct.models.pipeline_generator import PipelineGenerator
from labinstruct.reward.evaluator import Evaluator
from labinstruct.runs.folder import SECOND_DEV
from labinstruct.signals import sigterm_deferred
from labinstruct.train.checkpoint import Checkpoints
from labinstruct.train.curriculum import Curriculum
from labinstruct.train.monitor.run_logger import RunLogger, StepSeconds
from labinstruct.train.monitor.second_judge import SecondJudge
from labinstruct.train.plan import Plan
from labinstruct.train.policy import Policy
from labinstruct.train.rollout import Rollouts
from labinstruct.train.update import Updater, group_advantages, has_signal

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trainer:
    plan: Plan
    world: TorchWorld
    policy: Policy
    evaluator: Evaluator
    curriculum: Curriculum
    updater: Updater
    checkpoints: Checkpoints
    run_logger: RunLogger | None
    """Only the main rank has it."""
    second_judge: SecondJudge | None
    """Only the main rank has it, and only if the recipe names one."""

    def run(self, steps_taken: int, fully_judged: set[int]) -> None:
        """Round 0 has no steps. It evaluates the model as it was before training."""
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
                if weights_are_this_rounds:
                    self._evaluate(round_, last_step, can_generate=True)
                else:
                    self._evaluate_again(round_, last_step)
            if self.run_logger and weights_are_this_rounds:
                self.run_logger.write_report()
                self.checkpoints.prune(settings.keep_checkpoints)
                self._stop_at_alarm(round_)

    def _step(self, round_: int, step: int) -> None:
        rollouts = Rollouts(self.plan, self.policy, self.world, self.evaluator)
        tasks = self.curriculum.draw(step)
        started = perf_counter()

        # Roll out: this rank samples a group of G videos for each of its tasks.
        groups = rollouts.sample(round_, step, tasks)
        sampled = perf_counter()

        # Reward: every rank gets the rewards of all groups, [tasks, G].
        rewards = rollouts.rewards(groups)
        failures = [reason for group in rewards for reason in group.failures]
        videos = len(tasks) * self.plan.recipe.rollout.group_size
        self._stop_if_too_many(failures, videos, f"step {step}")
        rewarded = perf_counter()

        # Advantages: each reward is compared with the others of its group, [tasks, G].
        advantages = [group_advantages(group.totals) for group in rewards]
        self.curriculum.record(tasks, [has_signal(group) for group in advantages])

        # Update: the objective turns trajectories and advantages into a loss.
        update_metrics = self.updater.update(step, groups, advantages)
        seconds = StepSeconds(sampled - started, rewarded - sampled, perf_counter() - rewarded)

        with sigterm_deferred():
            if self.run_logger:
                self.run_logger.step(round_, step, rewards, advantages, update_metrics, seconds)
                self.checkpoints.save_latest(step)
            rollouts.prune(groups)

    def _save_round(self, round_: int, step: int) -> None:
        if self.world.is_main and not self.plan.folder.checkpoint(round_).exists():
            self.checkpoints.save_round(round_, step)

    def _evaluate_again(self, round_: int, step: int) -> None:
        """Complete the evaluation of an earlier round, as far as its files allow."""
        run, initial = self.plan.folder, self.plan.recipe.lora.init
        if self.world.broadcast(lambda: run.is_evaluated(round_)):
            self._evaluate(round_, step, can_generate=False)
        elif round_ == 0 or run.checkpoint(round_).exists():
            with self.checkpoints.weights_of(round_, Path(initial) if initial else None):
                self._evaluate(round_, step, can_generate=True)
        elif self.world.is_main:
            logger.warning(f"Round {round_} has lost both its evaluation and its checkpoint.")

    def _evaluate(self, round_: int, step: int, can_generate: bool) -> None:
        """Without `can_generate`, only the unjudged videos are judged again."""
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
        if self.second_judge:
            evaluations[SECOND_DEV] = self.plan.second_evaluation(round_)
            boards[SECOND_DEV] = self.second_judge.judge(round_)
        if can_generate:
            for split, board in boards.items():
                reasons = list(board.unjudged.values())
                self._stop_if_too_many(reasons, len(board.samples), f"round {round_}'s {split} set")
        for split, board in boards.items():
            evaluations[split].save(board)
        extra = self.second_judge.compare(round_) if self.second_judge else {}
        extra["time/evaluation"] = perf_counter() - started
        self.run_logger.evaluation(round_, step, boards, extra)

    def _generator(self, round_: int) -> PipelineGenerator:
        recipe, family = self.plan.recipe, self.policy.family
        adapter = self.plan.folder.checkpoint(round_) if round_ else recipe.lora.init
        name = self.world.broadcast(lambda: adapter_fingerprint(Path(adapter)) if adapter else None)
        return PipelineGenerator(self.plan.model, recipe.eval, name, lambda: family, recipe.model)

    def _stop_at_alarm(self, round_: int) -> None:
        recipe, alarms = self.plan.recipe, self.plan.folder.alarms(round_)
        if alarms and recipe.alarm.stop and round_ < recipe.train.rounds:
            raise RunStopped(f"{alarms[0]} To continue despite it, pass --alarm.stop false.")

    def _stop_if_too_many(self, failures: Sequence[str], videos: int, where: str) -> None:
        limit = self.plan.recipe.reward.max_failure_share
        if len(failures) / videos > limit:
            raise RunStopped(
                f"{len(failures)} of {videos} videos in {where} got no score, which is over "
                f"reward.max_failure_share ({limit:g}). The first reason: {failures[0]}. "
                "Fix that, and run the same command again."
            )
