"""Put a run together, the cheap checks first, and train."""

from contextlib import ExitStack

from labinstruct.eval.judging import try_out
from labinstruct.progress import console
from labinstruct.reward.judges import Judge
from labinstruct.train.checkpoints import Checkpoints
from labinstruct.train.journal import Journal
from labinstruct.train.learner import Learner
from labinstruct.train.metrics_file import MetricsFile
from labinstruct.train.plan import Plan
from labinstruct.train.policy import Policy
from labinstruct.train.ranks import Ranks
from labinstruct.train.rollout import Rollouts
from labinstruct.train.tracking import Tracker
from labinstruct.train.trainer import Trainer


def train(plan: Plan, judge: Judge, ranks: Ranks) -> None:
    """Start the run in the plan's folder, or resume it."""
    recipe = plan.recipe
    inputs = plan.inputs_with(judge.identity)
    plan.folder.check(recipe, inputs)
    with ExitStack() as stack:
        evaluator = recipe.judge.evaluator(judge, plan.folder.path, ranks.count)
        stack.enter_context(evaluator)
        try_out(evaluator, plan.shots())

        policy = Policy.load(plan, ranks.device)
        learner = Learner(policy.lora, policy.objective, recipe.train, ranks)
        checkpoints = Checkpoints(plan.folder, policy.lora, learner.optimizer)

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

        rollouts = Rollouts(plan, policy.family, policy.objective, evaluator)
        trainer = Trainer(
            plan, ranks, policy.family, evaluator, rollouts, learner, checkpoints, journal
        )
        trainer.run(steps_taken, fully_judged)
