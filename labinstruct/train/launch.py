"""Put a run together, the cheap checks first, and train."""

import logging
from contextlib import ExitStack

import torch

from labinstruct.benchmark.contamination import mark
from labinstruct.caveats import (
    texts,
)
from labinstruct.distributed.torch_world import TorchWorld
from labinstruct.errors import InputError
from labinstruct.eval.evaluation import SCORES
from labinstruct.eval.judging import try_judge
from labinstruct.files import remove_leftovers
from labinstruct.models.host_memory import require_host_memory
from labinstruct.progress import printable
from labinstruct.reward.evaluator import Evaluator
from labinstruct.reward.judges import Judge
from labinstruct.runs.metrics_file import MetricsFile
from labinstruct.train.checkpoints import Checkpoints
from labinstruct.train.curriculum import Curriculum
from labinstruct.train.journal import RunLogger
from labinstruct.train.learner import Learner
from labinstruct.train.plan import Plan
from labinstruct.train.policy import Policy
from labinstruct.train.preflight import preflight
from labinstruct.train.second_opinion import SECOND, SECOND_DEV, SecondOpinion, second_evaluation
from labinstruct.train.tracking import Tracker
from labinstruct.train.trainer import Trainer

logger = logging.getLogger(__name__)


def train(plan: Plan, judge: Judge, world: TorchWorld, second: Judge | None = None) -> None:
    """Start the run in the plan's folder, or resume it. Only the main process has `second`."""
    recipe, inputs = plan.recipe, plan.inputs_with(judge.identity)
    with ExitStack() as stack:
        if world.is_main:
            for warning in plan.warnings():
                logger.warning(printable(warning))
            stack.enter_context(plan.folder.locked())
            plan.folder.check(recipe, inputs)
            remove_leftovers(plan.folder.latest.parent)
        require_host_memory(plan.model, world.device, recipe.model.dtype, recipe.model)
        world.barrier()
        evaluator = stack.enter_context(recipe.judge.evaluator(judge, plan.folder.path, world.size))
        opinion = None
        if second and recipe.second_judge:
            asking = recipe.second_judge.evaluator(second, plan.folder.path / SECOND)
            opinion = SecondOpinion(plan, stack.enter_context(asking))
            opinion.check()
        world.broadcast(lambda: _try_the_judge(plan, evaluator))

        policy, curriculum = Policy.load(plan, world), Curriculum(plan)
        preflight(plan, policy, world)
        learner = Learner(policy.lora, policy.objective, recipe.train, world)
        others = {f"objective/{name}": tensor for name, tensor in policy.objective.state.items()}
        others["curriculum/disagreed"] = torch.from_numpy(curriculum.disagreed)
        checkpoints = Checkpoints(plan.folder, policy.lora, learner.optimizer, others)

        steps_taken = checkpoints.restore()
        _require_one_folder(world.gather([steps_taken]), plan)
        metrics = MetricsFile(plan.folder.metrics) if world.is_main else None
        [judged] = world.gather([_judged_rounds(plan, metrics, steps_taken)] if metrics else [])

        run_logger = None
        if metrics:
            notes = [note for note in (judge.identity.caveat, *texts(plan.caveats)) if note]
            for line in notes + _remarks(plan, world, steps_taken):
                logger.info(line)
            if plan.contamination:
                mark(plan.folder.path, plan.contamination)
            record = plan.folder.claim(recipe, inputs, plan.model.edition)
            metrics.rewind(steps_taken)
            tracker = Tracker(record, plan.folder.path, notes)
            stack.push(lambda error, *_: tracker.close(failed=error is not None))
            run_logger = RunLogger(plan, metrics, tracker)
        world.barrier()  # no rank writes before the folder is claimed

        trainer = Trainer(
            plan, world, policy, evaluator, curriculum, learner, checkpoints, run_logger, opinion
        )
        trainer.run(steps_taken, judged)


def _try_the_judge(plan: Plan, evaluator: Evaluator) -> None:
    """A run that resumes has passed the trial, and does not pay for it again."""
    record = plan.folder.record()
    if record is None or record.recipe.rollout.of_videos() != plan.recipe.rollout.of_videos():
        try_judge(evaluator, plan.shots())
    elif plan.recipe.judge.base_url:
        plan.recipe.judge.check()


def _judged_rounds(plan: Plan, metrics: MetricsFile, steps_taken: int) -> set[int]:
    if not plan.recipe.second_judge:
        return metrics.fully_judged_rounds(steps_taken, [*plan.held_out])
    rounds = metrics.fully_judged_rounds(steps_taken, [*plan.held_out, SECOND_DEV])
    return {n for n in rounds if (second_evaluation(plan, n).folder / SCORES).exists()}


def _require_one_folder(steps_taken: list[int], plan: Plan) -> None:
    if len(set(steps_taken)) > 1:
        raise InputError(
            f"The processes find different checkpoints in {plan.folder.path}. "
            "Put --out on a file system that all nodes share."
        )


def _remarks(plan: Plan, world: TorchWorld, steps_taken: int) -> list[str]:
    idle = world.size - plan.recipe.rollout.tasks_per_step
    sharded = world.shards(plan.recipe.model.shard)
    return [
        *[f"The transformer is sharded over {world.size} processes."] * sharded,
        *[f"{idle} processes get no group. Raise rollout.tasks_per_step."] * (idle > 0),
        *[f"Resuming after step {steps_taken}."] * bool(steps_taken),
    ]
