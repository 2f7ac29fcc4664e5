"""Choose the best videos of an evaluation of the training tasks, for supervised training."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from labinstruct.data import trained_on
from labinstruct.data.folder import short_list
from labinstruct.data.task import Level, Task
from labinstruct.errors import InputError
from labinstruct.eval.evaluation import MANIFEST, Evaluation
from labinstruct.eval.samples import Sample
from labinstruct.files import digest
from labinstruct.reward.scoring import merit

INPUTS = ("instruction", "first_frame")


def best_videos(
    folder: Path, training: Sequence[Task], held_out: Mapping[str, Sequence[Task]], share: float
) -> dict[str, Path]:
    """Return the videos by task id. Each level keeps its best `share`, and all that tie with them.

    A task takes part with its best video, and a video whose Overall is 0 is never kept.
    """
    best: dict[str, Sample] = {}
    for sample in _videos_of(training, folder, held_out):
        if merit(sample.answers) > merit(best.setdefault(sample.task.id, sample).answers):
            best[sample.task.id] = sample
    kept = {}
    for level in Level:
        merits = {id_: merit(s.answers) for id_, s in best.items() if s.task.level is level}
        top = sorted(merits.values(), reverse=True)[: math.ceil(share * len(merits))]
        for id_, own in merits.items():
            if own >= top[-1] and own[0] > 0 and (video := best[id_].video):
                kept[id_] = video.path
    if not kept:
        raise InputError(
            f"No video in {folder} has an Overall above 0, so there is nothing to learn from. "
            "Evaluate a better adapter, or use more --samples."
        )
    return kept


def _videos_of(
    training: Sequence[Task], folder: Path, held_out: Mapping[str, Sequence[Task]]
) -> list[Sample]:
    """Return the judged videos that were made from these tasks' own instructions and photos."""
    if not (folder / MANIFEST).is_file():
        raise InputError(
            f"data.clips is {folder}, which is not the --out folder of a finished "
            "`labinstruct eval`. Evaluate data.train first."
        )
    result = Evaluation.saved_in(folder).read()

    def of(tasks: Sequence[Task]) -> list[Sample]:
        inputs = {
            (task.id, task.instruction, digest(task.first_frame.read_bytes()))
            for task in tasks
            if task.first_frame.is_file()
        }
        made = ((sample, sample.video.meta) for sample in result.samples if sample.video)
        return [s for s, meta in made if (s.task.id, *map(meta.get, INPUTS)) in inputs]

    own = of(training)
    for split, tasks in held_out.items():
        # Dev may be taken out of data.train, whose evaluation then includes it.
        if (theirs := of(tasks)) and not own:
            raise InputError(
                f"data.clips is {folder}, which evaluates held-out tasks of {split}: "
                f"{short_list([*dict.fromkeys(sample.task.id for sample in theirs)])}. Name an "
                "evaluation of data.train."
            )
    if not (judged := [sample for sample in own if sample.answers]):
        raise InputError(
            f"data.clips is {folder}, which has no judged video that labinstruct generated for a "
            "task of data.train, with its present instruction and photo. Evaluate that data."
        )
    if "adapter" in result.system and not (folder / trained_on.FILE).exists():
        raise InputError(
            f"{folder} does not record what its adapter was trained on. Run its `labinstruct eval` "
            "command again, which adds that and repeats no work."
        )
    return judged
