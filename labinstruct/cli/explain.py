from pathlib import Path

from labinstruct.cli.flags import LevelFlag
from labinstruct.cli.printing import OutputFlags, list_unjudged
from labinstruct.eval.reader import Reader
from labinstruct.report.rollouts_page import rollouts_document
from labinstruct.report.score_tables import explanation_document
from labinstruct.runs.results import find_task, open_one
from labinstruct.runs.rollouts import KeptRollouts, refuse_groups


def run(
    result: str,
    /,
    *,
    task: str | None = None,
    groups: int | None = None,
    data: Path | None = None,
    level: LevelFlag = None,
    output: OutputFlags,
) -> int:
    """List the closed gates and missed critical items that lowered each video's score.

    Args:
        result: An evaluation, a run, a run's round (such as RUN:3), or a folder of verdicts.
            RUN/rollouts, or a folder in it, shows groups of training videos with their advantages.
        task: A task's id, or the number at its start.
            Show only this task, with every item that it missed.
        groups: The number of groups of rollouts to show. The default is 12, spread over the run.
        data: The data folder with the tasks. Only folders of verdicts and ratings.json need it.
        level: Use only the tasks of this level: L1 or L2.
    """
    reader = Reader(data, level)
    if rollouts := KeptRollouts.parse(result):
        tasks = [] if task is None else [task]
        output.show(rollouts_document(rollouts.choose(reader, groups, tasks, "--task")))
        return 0
    refuse_groups(groups)
    found = open_one(result, reader)
    if task is not None:
        id_ = find_task([each.id for each in found.tasks], task, "--task", result)
        found = found.of_tasks({id_})
    output.show(explanation_document(found, every_miss=task is not None))
    return list_unjudged(found.unjudged)
