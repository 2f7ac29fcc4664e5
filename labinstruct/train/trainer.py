"""The training loop. A round is some steps, a checkpoint, and an evaluation of dev and test."""

from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import cast

from labinstruct.background import Background
from labinstruct.distributed.torch_world import TorchWorld
from labinstruct.reward.evaluator import Evaluator
from labinstruct.runs.diagnosis import Finding
from labinstruct.signals import sigterm_deferred
from labinstruct.train import stopping
from labinstruct.train.branching import Branching
from labinstruct.train.checkpoint import Checkpoints
from labinstruct.train.curriculum import Curriculum, tasks_of_run
from labinstruct.train.evaluation import HeldOutEvaluator
from labinstruct.train.failures import stop_if_too_many
from labinstruct.train.monitor.run_logger import RunLogger, StepSeconds
from labinstruct.train.plan import Plan
from labinstruct.train.policy import Policy
from labinstruct.train.references import References
from labinstruct.train.rollout import Rollouts
from labinstruct.train.update import Updater, has_signal


@dataclass(frozen=True)
class Trainer:
    plan: Plan
    world: TorchWorld
    policy: Policy
    evaluator: Evaluator
    curriculum: Curriculum
    branching: Branching
    updater: Updater
    checkpoints: Checkpoints
    background: Background
    """It saves the state and writes the report, while the next videos are sampled."""
    run_logger: RunLogger | None
    """Only the main rank has it."""
    held_out: HeldOutEvaluator

    def run(self, steps_taken: int) -> None:
        """Round 0 has no steps. It evaluates the model as it was before training."""
        settings = self.plan.recipe.train
        take_step = self._supervised_step if self.plan.recipe.is_supervised else self._step
        if steps_taken < self.plan.steps:
            self._make_plans()
        for round_ in range(settings.rounds + 1):
            last_step = round_ * settings.steps_per_round
            while steps_taken < last_step and self._has_more_to_learn(steps_taken):
                steps_taken += 1
                take_step(round_, steps_taken)
            if steps_taken < last_step:
                break

            weights_are_this_rounds = steps_taken == last_step
            if weights_are_this_rounds and round_:
                self._save_round(round_, last_step)
            self.held_out.evaluate_round(round_, weights_are_this_rounds)
            if self.run_logger and weights_are_this_rounds:
                self.background.submit(self.run_logger.write_report)
                self.background.submit(self.checkpoints.prune, settings.keep_checkpoints)
        self.background.wait()
        self.held_out.evaluate_chosen_round()

    def _make_plans(self) -> None:
        """Plan all tasks at once, so that no GPU waits for the planner later."""
        tasks, recipe = tasks_of_run(self.plan), self.plan.recipe
        unplanned = self.branching.make_plans(tasks)
        failures = [unplanned[task.id] for task in tasks if task.id in unplanned]
        size = recipe.rollout.group_size
        stop_if_too_many(failures * size, len(tasks) * size, "the planned run", recipe.reward)

    def _step(self, round_: int, step: int) -> None:
        tasks, started = self.curriculum.draw(step), perf_counter()

        # Roll out: the ranks together sample a group of G videos for each task, or for one of
        # its segments.
        branches, lost = self.branching.branch(step, tasks)
        rollouts = Rollouts(
            self.plan, self.policy, self.world, step, branches, self.evaluator, round_, lost=lost
        )
        rollouts.sample()
        sampled = perf_counter()

        # Reward: every rank gets the rewards of all groups, [tasks, G].
        rewards = rollouts.rewards()
        failures = [reason for group in rewards for reason in group.failures]
        videos = len(tasks) * self.plan.recipe.rollout.group_size
        stop_if_too_many(failures, videos, f"step {step}", self.plan.recipe.reward)
        rewarded = perf_counter()

        # Advantages: each reward is compared with the others of its group, [tasks, G].
        advantages = [group.advantages for group in rewards]
        self.curriculum.record(tasks, [has_signal(group) for group in advantages])

        # Update: the objective turns the sampled examples and advantages into a loss.
        update_metrics = self.updater.update(step, rollouts, advantages)
        seconds = StepSeconds(sampled - started, rewarded - sampled, perf_counter() - rewarded)

        if self.run_logger:
            with sigterm_deferred():
                rollouts.record(rewards)
                self.run_logger.step(round_, step, rewards, update_metrics, seconds)
                self.checkpoints.save_latest(step)
                rollouts.prune()

    def _supervised_step(self, round_: int, step: int) -> None:
        clips = References(self.plan, self.policy, self.world, step, self.curriculum.draw(step))
        started = perf_counter()
        weights = clips.encode()
        encoded = perf_counter()
        update_metrics = self.updater.update(step, clips, weights)
        seconds = StepSeconds(encoded - started, 0, perf_counter() - encoded)

        if self.run_logger:
            with sigterm_deferred():
                self.run_logger.step(round_, step, [], update_metrics, seconds)
                self.checkpoints.save_latest(step)
                clips.prune()

    def _save_round(self, round_: int, step: int) -> None:
        if self.world.is_main and not self.plan.folder.checkpoint(round_).exists():
            self.checkpoints.save_round(round_, step)

    def _has_more_to_learn(self, step: int) -> bool:
        """All ranks get the same answer, or all raise RunStopped."""
        findings = self.world.broadcast(partial(self._halting_findings, step))
        stopping.stop_for(self.plan, findings, step)
        return not findings

    def _halting_findings(self, step: int) -> list[Finding]:
        run_logger = cast(RunLogger, self.run_logger)
        found = stopping.findings_after(self.plan, run_logger.metrics_file.rows, step)
        stopping.record_overruled(self.plan, found, step)
        if halting := stopping.halting(self.plan, found):
            self.background.wait()  # the state is on disk before any rank ends
            run_logger.halt(stopping.record_halt(self.plan, halting, step))
        return halting
