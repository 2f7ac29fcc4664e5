"""Count a whole run's videos and its requests to each judge, without loading weights."""

from collections import Counter

from labinstruct.estimate import Printout
from labinstruct.estimate.judge_cost import (
    EVALUATION,
    PICKS,
    TRAINING,
    JudgeCost,
    briefs_of,
    typical_segment,
)
from labinstruct.eval.planner import Brief
from labinstruct.runs.folder import FINAL
from labinstruct.train.base_evaluation import reused_splits
from labinstruct.train.curriculum import tasks_of_run
from labinstruct.train.plan import EvaluationPlan, Plan

OTHER_JUDGES = {"second_judge": "The second judge", "test_judge": "The test judge"}


def evaluations_of(plan: Plan) -> list[tuple[EvaluationPlan, int]]:
    """Return each set of splits that the run generates together, and its videos for each task."""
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
        for splits, times in together.items():
            if splits:
                counted.append((planned.only(splits), times * planned.settings.samples))
    return counted


def part_of(planned: EvaluationPlan) -> str:
    """Return the part of a judge's usage that these videos count towards."""
    return FINAL if FINAL in planned.splits else EVALUATION


def briefs_of_run(plan: Plan) -> list[Brief]:
    evaluated = [(task, each.settings) for each in plan.evaluation_plans for task in each.tasks]
    return briefs_of([*evaluated, *((task, plan.recipe.rollout) for task in tasks_of_run(plan))])


def judge_costs(plan: Plan) -> dict[str, JudgeCost]:
    """Return the cost of each judge, by its table in the recipe."""
    recipe, judges = plan.recipe, plan.recipe.judges_by_table
    judges.pop("planner", None)
    costs = {table: JudgeCost(judge, plan.folder.path) for table, judge in judges.items()}
    groups = Counter(task.id for task in tasks_of_run(plan) if not recipe.is_supervised)
    for task in plan.training_tasks:
        if videos := groups[task.id] * recipe.rollout.group_size:
            judged = typical_segment(task) if recipe.rollout.segments_of(task) > 1 else task
            costs["judge"].add_planned(judged, plan.rollout_params(task), videos, TRAINING)
    for planned, videos in evaluations_of(plan):
        for split, tasks in planned.splits.items():
            table = "test_judge" if recipe.test_judge and split != "dev" else "judge"
            for task in tasks:
                costs[table].add_planned(task, planned.params(task), videos, part_of(planned))
                costs["judge"].add_picks(task, planned.params(task), planned.settings, videos)
    if recipe.second_judge:
        videos = (recipe.train.rounds + 1) * recipe.eval.samples
        for task in plan.held_out["dev"]:
            costs["second_judge"].add_planned(task, plan.evaluation_params(task), videos)
    return costs


def describe_workload(plan: Plan, costs: dict[str, JudgeCost]) -> Printout:
    recipe, cost, evaluations = plan.recipe, costs["judge"], evaluations_of(plan)
    rollouts = 0 if recipe.is_supervised else len(tasks_of_run(plan)) * recipe.rollout.group_size
    videos = sum(count * len(planned.tasks) for planned, count in evaluations)
    final = sum(count * len(planned.splits.get(FINAL, ())) for planned, count in evaluations)
    evaluating = cost.usage_of(EVALUATION, FINAL, PICKS)
    share = {
        "requests": evaluating.requests / cost.usage.requests,
        "tokens": evaluating.tokens / cost.usage.tokens,
    }
    document = {
        "steps": plan.steps,
        "rollouts": rollouts,
        "evaluation_videos": videos,
        "final_evaluation_videos": final,
        **cost.to_record(),
        TRAINING: cost.to_record(TRAINING),
        EVALUATION: cost.to_record(EVALUATION, FINAL),
        **{table: costs[table].to_record() if table in costs else None for table in OTHER_JUDGES},
        "evaluation_share": share,
    }
    of_final = f" The final evaluation makes {final:,} of them." if plan.final else ""
    lines = [
        f"Training: {rollouts:,} rollouts in {plan.steps:,} steps.",
        f"Evaluation: {videos:,} videos, in rounds 0 to {recipe.train.rounds}.{of_final}",
        f"The judge: {cost.describe()}.",
        f"Evaluation's share: {share['requests']:.0%} of the requests and "
        f"{share['tokens']:.0%} of the tokens.",
    ]
    for table, name in OTHER_JUDGES.items():
        if table in costs:
            lines.append(f"{name} adds {costs[table].describe()}.")
    return Printout(document, lines)
