"""Put a run together, with the cheap checks first, and start the trainer."""

import logging
import math
from contextlib import ExitStack
from pathlib import Path

import torch

from labinstruct.background import Background
from labinstruct.caveats import CHOSEN_BY_TEST, TRAINED_ON_SYNTHETIC
from labinstruct.data.contamination import mark
from labinstruct.distributed.torch_world import TorchWorld
from labinstruct.errors import InputError
from labinstruct.eval.audit_folder import AuditFolder
from labinstruct.eval.judging import try_judge
from labinstruct.files import locked, remove_leftovers
from labinstruct.progress import printable
from labinstruct.reward.evaluator import Evaluator
from labinstruct.reward.judges.settings import JudgeSettings
from labinstruct.reward.judges.shared import open_judge
from labinstruct.runs.folder import SECOND_JUDGE, TEST_JUDGE
from labinstruct.runs.metrics_file import MetricsFile
from labinstruct.train import stopping
from labinstruct.train.base_evaluation import copy_base_evaluation
from labinstruct.train.branching import Branching
from labinstruct.train.checkpoint import Checkpoints
from labinstruct.train.curriculum import Curriculum
from labinstruct.train.evaluation import HeldOutEvaluator
from labinstruct.train.monitor.run_logger import RunLogger
from labinstruct.train.monitor.second_judge import SecondJudge
from labinstruct.train.monitor.wandb_logger import WandbLogger
from labinstruct.train.plan import Plan
from labinstruct.train.policy import Policy
from labinstruct.train.preflight import preflight
from labinstruct.train.resuming import changes_at_stop, check_resumable, earlier_recipe, record_run
from labinstruct.train.trainer import Trainer
from labinstruct.train.update import Updater

logger = logging.getLogger(__name__)


def run_training(plan: Plan, world: TorchWorld) -> None:
    """Start the run in the plan's folder, or resume it."""
    recipe = plan.recipe
    with ExitStack() as stack:
        if world.is_main:
            stack.enter_context(locked(plan.folder.path))
            check_resumable(plan)  # again, now that no other process can change the folder
            remove_leftovers(plan.folder.latest.parent)
        world.barrier()

        evaluator = test_evaluator = _open_evaluator(plan, recipe.judge, "", world, stack)
        if recipe.test_judge:
            test_evaluator = _open_evaluator(plan, recipe.test_judge, TEST_JUDGE, world, stack)
        if plan.planner and recipe.planner:
            world.broadcast(recipe.planner.check)
        second_judge = _open_second_judge(plan, stack) if world.is_main else None

        policy, curriculum = Policy.load(plan, world), Curriculum(plan)
        preflight(plan, policy, world)
        updater = Updater(policy.lora, policy.objective, recipe.train, world)
        state = {f"objective/{name}": tensor for name, tensor in policy.objective.state.items()}
        state["curriculum/disagreed"] = torch.from_numpy(curriculum.had_signal)
        background = stack.enter_context(Background(backlog=4))
        checkpoints = Checkpoints(
            plan.folder, policy.lora, updater.optimizer, state, background, plan.frozen_lora
        )
        steps_taken = checkpoints.restore()
        _require_one_folder(world.gather([steps_taken]), plan)

        run_logger = None
        if world.is_main:
            _announce(plan, world, steps_taken)
            run_logger = _start_logging(plan, world, evaluator, steps_taken, stack)
            copy_base_evaluation(plan)
        world.barrier()  # no rank writes before the run is recorded

        Trainer(
            plan=plan,
            world=world,
            policy=policy,
            evaluator=evaluator,
            curriculum=curriculum,
            branching=Branching(plan, policy, world, evaluator),
            updater=updater,
            checkpoints=checkpoints,
            background=background,
            run_logger=run_logger,
            held_out=HeldOutEvaluator(
                plan,
                world,
                policy,
                evaluator,
                test_evaluator,
                checkpoints,
                run_logger,
                second_judge,
            ),
        ).run(steps_taken)


def _open_evaluator(
    plan: Plan, settings: JudgeSettings, subfolder: str, world: TorchWorld, stack: ExitStack
) -> Evaluator:
    judge = stack.enter_context(open_judge(settings, world))
    folder = plan.folder.path / subfolder
    evaluator = stack.enter_context(settings.evaluator(judge, folder, world.size))
    world.broadcast(lambda: _try_the_judge(plan, settings, evaluator))
    return evaluator


def _open_second_judge(plan: Plan, stack: ExitStack) -> SecondJudge | None:
    if (settings := plan.recipe.second_judge) is None:
        return None
    evaluator = settings.evaluator(settings.open(), plan.folder.path / SECOND_JUDGE)
    second_judge = SecondJudge(plan, stack.enter_context(evaluator))
    second_judge.check()
    return second_judge


def _try_the_judge(plan: Plan, settings: JudgeSettings, evaluator: Evaluator) -> None:
    """A run that resumes has passed the trial, and does not pay for it again."""
    earlier, recipe = earlier_recipe(plan), plan.recipe
    if (
        earlier is None
        or earlier.rollout.of_videos() != recipe.rollout.of_videos()
        or earlier.final_eval != recipe.final_eval
    ):
        try_judge(evaluator, plan.example_videos(settings))
    elif settings.kind == "hosted":
        settings.check()


def _require_one_folder(steps_taken: list[int], plan: Plan) -> None:
    if len(set(steps_taken)) > 1:
        raise InputError(
            f"The processes find different checkpoints in {plan.folder.path}. "
            "Put --out on a file system that all nodes share."
        )


def _announce(plan: Plan, world: TorchWorld, steps_taken: int) -> None:
    recipe = plan.recipe
    if world.is_sharded:
        logger.info(f"The transformer is sharded over {world.shards} processes.")
    batches = math.ceil(recipe.rollout.group_size / recipe.rollout.batch_size)
    if recipe.is_supervised:
        batches = 1
    groups = math.ceil(recipe.rollout.tasks_per_step / recipe.train.updates_per_step)
    if (idle := world.size - groups * batches) > 0:
        logger.info(f"{idle} processes wait in each update, at this rollout.tasks_per_step.")
    for line in plan.clips.describe() if plan.clips else ():
        logger.info(printable(line))
    if not plan.recipe.data.dev:
        left = len(plan.training_tasks)
        logger.info(f"Dev is taken out of data.train, which leaves {left:,} tasks to train on.")
    if steps_taken:
        logger.info(f"Resuming after step {steps_taken}.")


def _start_logging(
    plan: Plan, world: TorchWorld, evaluator: Evaluator, steps_taken: int, stack: ExitStack
) -> RunLogger:
    notes = plan.notes
    for note in notes:
        logger.info(note)
    if judges_note := evaluator.identity.caveat:
        logger.info(judges_note)
        notes.insert(0, judges_note)
    if plan.leaks:
        mark(plan.folder.path, plan.leaks)
    if plan.overlap_with_test:
        mark(plan.folder.path, plan.overlap_with_test, CHOSEN_BY_TEST)
    if TRAINED_ON_SYNTHETIC in plan.caveats:
        mark(plan.folder.path, [], TRAINED_ON_SYNTHETIC)
    stopping.record_start(plan, changes_at_stop(plan), steps_taken)
    record = record_run(plan)
    if audit := plan.recipe.train.audit:
        AuditFolder(Path(audit)).tie_to(evaluator.identity)
    metrics_file = MetricsFile(plan.folder.metrics)
    metrics_file.rewind(steps_taken)
    if gap := metrics_file.describe_gap(steps_taken):
        logger.info(gap)
    wandb = WandbLogger(plan.recipe, record.id, plan.folder.path, notes)
    stack.push(lambda error, *_: wandb.close(failed=error is not None))
    gpus = 0 if world.device.type == "cpu" else world.size
    return RunLogger(plan, metrics_file, wandb, gpus)
