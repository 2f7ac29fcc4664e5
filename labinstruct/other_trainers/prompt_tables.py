"""Write tasks as the prompt table that another trainer reads."""

import json
import os
from pathlib import Path
from typing import Any

from labinstruct.data.folder import of_level, require_inputs
from labinstruct.data.task import Task
from labinstruct.errors import InputError
from labinstruct.extras import require_extra
from labinstruct.files import staged, write_text
from labinstruct.other_trainers.known_tasks import KnownTasks
from labinstruct.schema import fold

MAX_SIDE = 2048


def _flow_factory(task: Task, photo: Path) -> dict[str, Any]:
    return {"prompt": task.instruction, "image": str(photo), "task_id": task.id}


def _unirl(task: Task, photo: Path) -> dict[str, Any]:
    media = [{"modality": "image", "role": "condition", "uri": str(photo)}]
    return {"prompt": task.instruction, "media": media, "metadata": {"task_id": task.id}}


def _verl_omni(task: Task, photo: Path) -> dict[str, Any]:
    return {
        "data_source": "labinstruct",
        "prompt": [{"role": "user", "content": f"<image>{task.instruction}"}],
        "negative_prompt": [{"role": "user", "content": "<image> "}],
        "images": [{"image": str(photo)}],
        "reward_model": {"style": "model", "ground_truth": task.id},
        "extra_info": {"task_id": task.id},
    }


ROWS = {"flow_factory": _flow_factory, "unirl": _unirl, "verl_omni": _verl_omni}


def write_prompt_table(
    data: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    trainer: str,
    level: str | None = None,
    allow_leaks: bool = False,
) -> Path:
    """Write a data folder's tasks for "flow-factory", "unirl" or "verl-omni", and return the table.

    It is train.jsonl in the folder `out`, or train.parquet for verl-omni. The photos go to images/,
    upright and in sRGB, as our trainer sees them. `level` selects only "L1" or only "L2".
    """
    if not (row_of := ROWS.get(fold(trainer))):
        raise InputError(f"trainer is {trainer!r}. Use flow-factory, unirl or verl-omni.")
    if is_parquet := row_of is _verl_omni:
        require_extra("author", "A parquet table")
    require_inputs(tasks := of_level(KnownTasks.of(Path(data), allow_leaks).all, level, data))
    rows = []
    for task in tasks:
        (photo := task.photo()).thumbnail((MAX_SIDE, MAX_SIDE))
        with staged(file := Path(out, "images", f"{task.id}.png").absolute()) as stage:
            photo.save(stage, "PNG", compress_level=1)
        rows.append(row_of(task, file))
    if not is_parquet:
        write_text(table := Path(out, "train.jsonl"), "".join(f"{json.dumps(r)}\n" for r in rows))
        return table
    from pyarrow import Table, parquet

    with staged(table := Path(out, "train.parquet")) as stage:
        parquet.write_table(Table.from_pylist(rows), stage)
    return table
