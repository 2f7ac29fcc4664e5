"""Evaluate a run's weights on its held-out tasks. Every rank makes the same calls."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

from labinstruct.distributed.torch_world import TorchWorld
from labinstruct.eval.evaluation import Evaluation
from labinstruct.models.adapter_files import adapter_fingerprint
from labinstruct.models.pipeline_generator import PipelineGenerator
from labinstruct.reward.evaluator import Evaluator
from labinstruct.runs.folder import SECOND_DEV
from labinstruct.train.checkpoint import Checkpoints
from labinstruct.train.failures import stop_if_too_many
from labinstruct.train.monitor.run_logger import RunLogger
from labinstruct.train.monitor.second_judge import SecondJudge
from labinstruct.train.plan import Plan
from labinstruct.train.policy import Policy

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class HeldOutEvaluator:
    plan: Plan
    world: TorchWorld
    policy: Policy
    evaluator: Evaluator
    checkpoints: Checkpoints
    run_logger: RunLogger | None
    """Only the main rank has it."""
    second_judge: SecondJudge | None
    """Only the main rank has it, and only if the recipe names one."""

    def evaluate_round(self, round_: int, step: int) -> None:
        """Evaluate the round that has just ended."""
        self._evaluate(round_, step, can_generate=True)

    def complete_round(self, round_: int, step: int) -> None:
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
        started, recipe = perf_counter(), self.plan.recipe
        evaluations = {split: self.plan.evaluation(round_, split) for split in self.plan.held_out}
        if can_generate:
            generator = self._generator(round_)
            self._generate_and_judge([*evaluations.values()], generator, recipe.eval.seed)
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
                reasons, where = list(board.unjudged.values()), f"round {round_}'s {split} set"
                stop_if_too_many(reasons, len(board.samples), where, recipe.reward)
        for split, board in boards.items():
            evaluations[split].save(board)
        extra = self.second_judge.compare(round_) if self.second_judge else {}
        extra["time/evaluation"] = perf_counter() - started
        self.run_logger.evaluation(round_, step, boards, extra)

    def _generate_and_judge(
        self, evaluations: Sequence[Evaluation], generator: PipelineGenerator, seed: int
    ) -> None:
        """All ranks come here together, with the same evaluations, and share their videos."""
        for own in [whole.share(self.world, generator) for whole in evaluations]:
            own.run(generator, self.evaluator, seed)

    def _generator(self, round_: int) -> PipelineGenerator:
        recipe, family = self.plan.recipe, self.policy.family
        adapter = self.plan.folder.checkpoint(round_) if round_ else recipe.lora.init
        name = self.world.broadcast(lambda: adapter_fingerprint(Path(adapter)) if adapter else None)
        return PipelineGenerator(self.plan.model, recipe.eval, name, lambda: family, recipe.model)
