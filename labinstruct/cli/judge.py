from pathlib import Path
from typing import Any

from labinstruct.cli.flags import LevelFlag, flags_for, judge_settings
from labinstruct.cli.printing import list_unjudged, print_either, print_usage
from labinstruct.data.contamination import carry_mark
from labinstruct.data.folder import load_tasks
from labinstruct.errors import InputError
from labinstruct.estimate.judge_cost import JudgeCost, describe_judging
from labinstruct.eval.evaluation import Evaluation
from labinstruct.eval.judging import keeping_prompt
from labinstruct.eval.routine import complete, survey
from labinstruct.eval.samples import find_video, samples_in
from labinstruct.files import locked
from labinstruct.llm.usage import Usage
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
    evaluation = Evaluation(out, tasks, (), samples_in(videos), other_videos=videos, is_bare=True)
    settings = keeping_prompt(judge_settings(judge), [out]).for_tasks(data, tasks)
    identity = settings.identity()

    if dry_run:
        survey(evaluation, identity)
        cost = JudgeCost(settings, out)
        for pair in evaluation.by_sample.values():
            cost.add_folder(tasks, *pair)
        printout = describe_judging(cost)
        print_either(json, printout.document, printout.text)
        return list_unjudged(printout.unjudged)

    with locked(out):
        found, used = survey(evaluation, identity), Usage()
        carry_mark(videos, out)
        if found.pending:
            with serving([settings], out), settings.evaluator(settings.open(), out) as evaluator:
                complete([found], evaluator)
            used = evaluator.meter.used
        judged = found.result()
    print_usage(settings, out)
    result = {
        "coverage": judged.views["pooled"].coverage,
        "unjudged": judged.unjudged,
        "usage": settings.to_record(used) | {"estimated_requests": used.estimated_requests},
    }
    summary = f"Verdicts for {len(judged.judged)} of {len(tasks)} tasks are in {out}"
    print_either(json, result, summary)
    return list_unjudged(judged.unjudged)
