"""Assign each source video to train or dev. A source keeps its split when more are added."""

from collections.abc import Sequence
from pathlib import Path

from labinstruct.data.groups import is_synthetic, source_name, source_of
from labinstruct.data.leaks import Split
from labinstruct.data.splits import split_sources
from labinstruct.data.task import Task
from labinstruct.errors import InputError
from labinstruct.files import write_json
from labinstruct.schema import Settings, read_record

FORMAT = 1
SPLITS_FILE = "splits.json"


class SplitsFile(Settings):
    format: int = FORMAT
    train: tuple[str, ...] = ()
    dev: tuple[str, ...] = ()


def read_splits(out: Path) -> dict[str, str]:
    """The split of each source that is already in splits.json."""
    file = out / SPLITS_FILE
    splits = read_record(SplitsFile, file, FORMAT) if file.exists() else SplitsFile()
    train, dev = ({source_name(name) for name in names} for names in (splits.train, splits.dev))
    if both := sorted(train & dev):
        raise InputError(
            f"{file} has {', '.join(both)} in both train and dev. Remove each from one list."
        )
    return dict.fromkeys(train, "train") | dict.fromkeys(dev, "dev")


def assign_splits(out: Path, tasks: Sequence[Task], dev_share: float) -> dict[str, str]:
    """Assign the new sources, so that about `dev_share` of all tasks are in dev."""
    earlier = read_splits(out)
    drawn = {}
    if not all(map(is_synthetic, tasks)):  # dev should be like the test set, which is real
        drawn = {source_of(task): "train" for task in tasks if is_synthetic(task)}
    splits = split_sources(Split(tasks), dev_share * len(tasks), drawn | earlier)
    if len(splits) > len(earlier):
        lists = {name: sorted(s for s in splits if splits[s] == name) for name in ("train", "dev")}
        write_json(out / SPLITS_FILE, {"format": FORMAT, **lists})
    return splits
