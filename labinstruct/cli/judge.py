from pathlib import Path
from typing import Any

from labinstruct.cli.flags import LevelFlag, flags_for, judge_settings
from labinstruct.cli.printing import list_unjudged, print_either, print_usage
from labinstruct.data.contamination import carry_mark
from labinstruct.data.folder import load_tasks
from labinstruct.errors import InputError
from labinstruct.estimate.judge_cost import JudgeCost, describe_judging
from labinstruct.eval.judging import (
    find_video,
    judge_videos,
    keeping_prompt,
    refuse_other_judges,
    tie_verdicts,
)
from labinstruct.eval.samples import sample_folder, sample_numbers, samples_in
from labinstruct.eval.scoreboard import Scoreboard
from labinstruct.files import locked
from labinstruct.reward.judges.served import serving
from labinstruct.reward.judges.settings import JudgeSettings

JudgeFlags: Any = flags_for(JudgeSettings, required="model")


def run(
    *,
    data: Path,
    videos: Path,
    out: Path,
    level: LevelFlag = None,
    dry_run: bool = False,
    json: bool = False,
    judge: JudgeFlags,
) -> int:
    """Judge each video against its task's checklist, and write the verdicts to OUT/<task>.json.

    If you run the command again, it judges only new or changed videos.

    Args:
        data: Data folder with the tasks.
        videos: Folder that holds <task>/video.mp4 or <task>.mp4.
        out: Output folder for the verdicts.
        level: Judge only the tasks of this level, L1 or L2.
        dry_run: Estimate the requests, tokens and cost, without calling the judge.
        json: Print the coverage and the usage, or the estimate, as one JSON document.
    """
    tasks = load_tasks(data, level)
    if not any(find_video(videos, task).exists() for task in tasks):
        raise InputError(
            f"{videos} has no video of these tasks, such as {tasks[0].id}/video.mp4. "
            "Check --videos and --data."
        )
    samples = samples_in(videos)
    folders = [(sample_folder(videos, n), sample_folder(out, n)) for n in sample_numbers(samples)]
    settings = keeping_prompt(judge_settings(judge), [out]).for_tasks(data, tasks)
    identity = settings.identity()
    for _, verdicts in folders:
        refuse_other_judges(identity, tasks, verdicts)

    if dry_run:
        cost = JudgeCost(settings, out)
        for pair in folders:
            cost.add_folder(tasks, *pair)
        printout = describe_judging(cost)
        print_either(json, printout.document, printout.text)
        return list_unjudged(printout.unjudged)

    with locked(out), serving([settings], out):
        tie_verdicts(tasks, folders)
        carry_mark(videos, out)
        with settings.evaluator(settings.open(), out) as evaluator:
            for pair in folders:
                judge_videos(evaluator, tasks, *pair)
        board = Scoreboard.read(tasks, out, per_task=samples)
    print_usage(settings, out)
    used = evaluator.meter.used
    result = {
        "coverage": board.views["pooled"].coverage,
        "unjudged": board.unjudged,
        "usage": settings.to_record(used) | {"estimated_requests": used.estimated_requests},
    }
    summary = f"Verdicts for {len(board.judged)} of {len(tasks)} tasks are in {out}"
    print_either(json, result, summary)
    return list_unjudged(board.unjudged)
