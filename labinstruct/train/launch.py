"""Put a run together, the cheap checks first, and train."""

from contextlib import ExitStack
from pathlib import Path

from labinstruct.eval.judging import try_out
from labinstruct.models.lora import Lora
from labinstruct.models.stock import load_family
from labinstruct.progress import console
from labinstruct.reward.judges import Judge
from labinstruct.seeds import derive_seed
from labinstruct.train.checkpoints import Checkpoints
from labinstruct.train.grpo import Grpo
from labinstruct.train.journal import Journal
from labinstruct.train.learner import Learner
from labinstruct.train.metrics_file import MetricsFile
from labinstruct.train.plan import Plan
from labinstruct.train.ranks import Ranks
from labinstruct.train.rollout import Rollouts
from labinstruct.train.tracking import Tracker
from labinstruct.train.trainer import Trainer


def train(plan: Plan, judge: Judge, ranks: Ranks) -> None:
    """Start the run in the plan's folder, or resume it."""
    recipe = plan.recipe
    inputs = plan.inputs | {"the judge's prompt": judge.identity.prompt}
    plan.folder.check(recipe, inputs)
    with ExitStack() as stack:
        evaluator = recipe.judge.evaluator(judge, plan.folder.path, ranks.count)
        stack.enter_context(evaluator)
        try_out(evaluator, plan.shots())

        family = load_family(plan.model, ranks.device, recipe.model.dtype)
        lora = Lora(family, recipe.lora.rank, recipe.lora.alpha, derive_seed(recipe.seed, "lora"))
        if recipe.lora.init:
            lora.start_from(Path(recipe.lora.init))
        if recipe.model.gradient_checkpointing:
            for transformer in family.transformers.values():
                transformer.enable_gradient_checkpointing()
        objective = Grpo(recipe.grpo, lora, recipe.rollout.window, recipe.rollout.noise_level)
        learner = Learner(lora, objective, recipe.train, ranks)
        checkpoints = Checkpoints(plan.folder, lora, learner.optimizer)

        steps_taken = checkpoints.restore()
        metrics = MetricsFile(plan.folder.metrics)
        fully_judged = metrics.fully_judged_rounds(until=steps_taken)
        ranks.wait()  # every rank has read the folder before one writes to it

        journal = None
        if ranks.is_main:
            notes = [note for note in (judge.identity.caveat, *plan.caveats) if note]
            for line in notes + [f"Resuming after step {steps_taken}."] * bool(steps_taken):
                console.print(line)
            record = plan.folder.claim(recipe, inputs)
            metrics.rewind(steps_taken)
            tracker = Tracker(record, plan.folder.path, notes)
            stack.push(lambda error, *_: tracker.close(failed=error is not None))
            journal = Journal(plan, metrics, tracker)

        rollouts = Rollouts(plan, family, objective, evaluator)
        trainer = Trainer(plan, ranks, family, evaluator, rollouts, learner, checkpoints, journal)
        trainer.run(steps_taken, fully_judged)
