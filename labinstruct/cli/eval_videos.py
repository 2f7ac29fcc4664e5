"""`eval --videos`, and the tables with which every `eval` ends."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from labinstruct.analysis.comparison import paired
from labinstruct.cli.printing import Output, list_unjudged, print_either, print_usage
from labinstruct.data.folder import load_tasks, of_level, prepared, spread
from labinstruct.data.task import Task
from labinstruct.distributed.world import is_main_process
from labinstruct.errors import InputError
from labinstruct.estimate.judge_cost import JudgeCost, describe_judging
from labinstruct.eval.evaluation import SECOND_JUDGE, Evaluation
from labinstruct.eval.planner import PLANNER
from labinstruct.eval.reader import Reader
from labinstruct.eval.result import EvalResult, unjudged_in
from labinstruct.eval.run import EvalOptions
from labinstruct.eval.video_sets import VideoSet, find_video_sets
from labinstruct.evaluating import evaluate_videos
from labinstruct.report.comparison_tables import overall_table
from labinstruct.report.leaderboard_tables import leaderboard_document
from labinstruct.report.pages import REPORT
from labinstruct.report.score_tables import scores_document
from labinstruct.reward.judges.settings import JudgeSettings
from labinstruct.runs.folder import reported_split
from labinstruct.runs.results import RoundReference, open_round

logger = logging.getLogger(__name__)


def judge_existing(
    videos: str,
    data: Path | None,
    out: Path | None,
    level: str | None,
    only_prepared: bool,
    dry_run: bool,
    options: EvalOptions,
    output: Output,
) -> int:
    in_a_run = RoundReference.parse(videos)
    if in_a_run and not data and (record := in_a_run.run.record()):
        data = Path(record.recipe.data.test)
    if data is None or out is None:
        raise InputError("--videos needs --data, for the checklists, and --out.")
    if not is_main_process():
        return 0
    all_tasks = load_tasks(data)
    tasks = of_level(all_tasks, level, data)
    tasks = spread(prepared(tasks) if only_prepared else tasks, options.limit)
    if in_a_run:
        sets = _sets_of_run(in_a_run, all_tasks, out)
    else:
        sets = find_video_sets(Path(videos), all_tasks, out)
    planned = {
        each.name or videos: (each, each.evaluation(out, tasks, options.best_of)) for each in sets
    }
    options = options.with_judges_for(data, tasks, out)
    if not dry_run:
        return print_results(evaluate_videos(planned, data, out, options), out, options, output)
    cost, again = _judge_cost(options.judge, out, planned, is_second=False), None
    if second := options.second_judge:
        again = _judge_cost(second, out / SECOND_JUDGE, planned, is_second=True)
    printout = describe_judging(cost, again)
    print_either(output.is_json, printout.document, printout.text)
    return list_unjudged(printout.unjudged)


def print_results(
    results: Sequence[EvalResult], out: Path, options: EvalOptions, output: Output
) -> int:
    """Return the exit status."""
    first, *others = results
    document = leaderboard_document(results) if others else scores_document(first, first.name)
    if len(others) == 1 and (pair := paired(*results)):
        document = replace(document, tables=[*document.tables, overall_table(pair)])
    output.show(document)
    print_usage(options.judge, out)
    if options.planner:
        print_usage(options.planner, out / PLANNER, "The planner")
    if options.second_judge:
        print_usage(options.second_judge, out / SECOND_JUDGE, "The second judge")
    logger.info(f"Report: {out / REPORT}")
    return list_unjudged(unjudged_in(results) if others else first.unjudged_by_any)


def _sets_of_run(named: RoundReference, tasks: Sequence[Task], out: Path) -> list[VideoSet]:
    """A run's result is a gain, so its name stands for both the base model and the chosen round."""
    rounds = [named.round()] if named.choice else sorted({0, named.round()})
    split, sets = named.split or reported_split(named.run, rounds), []
    for round_ in rounds:
        opened = open_round(named.run, round_, Reader(), split)
        folder = named.run.evaluation(round_, split)
        [found] = find_video_sets(folder, tasks, out)
        name = "" if named.choice else folder.parent.name
        sets.append(replace(found, name=name, caveats=opened.caveats))
    return sets


def _judge_cost(
    judge: JudgeSettings,
    out: Path,
    planned: Mapping[str, tuple[VideoSet, Evaluation]],
    is_second: bool,
) -> JudgeCost:
    cost = JudgeCost(judge, out)
    for found, first in planned.values():
        for number, (_, verdicts) in (first.second if is_second else first).by_sample.items():
            files = ((task, found.files.get((number, task.id))) for task in first.tasks)
            cost.add_videos([(task, file) for task, file in files if file], verdicts)
    return cost
