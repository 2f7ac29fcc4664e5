from pathlib import Path
from typing import Any

from labinstruct.benchmark.folder import load_tasks
from labinstruct.cli.flags import flags_for, judge_settings, open_judge
from labinstruct.cli.printing import list_unjudged
from labinstruct.errors import InputError
from labinstruct.eval.judging import find_video, judge_videos, refuse_other_judges
from labinstruct.eval.scoreboard import Scoreboard
from labinstruct.files import require_writable
from labinstruct.reward.evaluator import Evaluator
from labinstruct.reward.judges.settings import JudgeSettings

JudgeFlags: Any = flags_for(JudgeSettings, required="model")


def run(*, data: Path, videos: Path, out: Path, level: str | None = None, judge: JudgeFlags) -> int:
    """Write OUT/<task>.json for each video. Run again, it asks only about new or changed ones.

    Args:
        data: A data folder.
        videos: The folder that holds <task>/video.mp4 or <task>.mp4.
        out: The folder for the verdicts.
        level: L1 or L2 alone.
    """
    tasks = load_tasks(data, level)
    if not any(find_video(videos, task).exists() for task in tasks):
        raise InputError(f"{videos} has no video of these tasks, such as {tasks[0].id}/video.mp4.")
    settings = judge_settings(judge)
    chosen = open_judge(settings)
    refuse_other_judges(chosen.identity, tasks, out)
    require_writable(out)
    with Evaluator(chosen, settings.concurrency) as evaluator:
        judge_videos(evaluator, tasks, videos, out)
    board = Scoreboard.read(tasks, out)
    print(f"Verdicts for {len(board.judged)} of {len(tasks)} tasks are in {out}")
    return list_unjudged(board.unjudged)
