"""Assign each source video to train or dev. A source keeps its split when more are added."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from labinstruct.benchmark.groups import source_name, source_of
from labinstruct.benchmark.leaks import Index, Split
from labinstruct.benchmark.task import Task
from labinstruct.errors import InputError
from labinstruct.files import write_json
from labinstruct.schema import Settings, read_record
from labinstruct.seeds import derive_seed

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
    splits = read_splits(out)
    known, sizes = len(splits), Counter(map(source_of, tasks))

    def size(sources: Sequence[str]) -> int:
        return sum(sizes[source] for source in sources)

    def in_dev() -> int:
        return size([source for source, split in splits.items() if split == "dev"])

    groups, new = _linked_sources(tasks), []
    for group in groups:
        if earlier := next((splits[source] for source in group if source in splits), None):
            splits = dict.fromkeys(group, earlier) | splits
        else:
            new.append(group)

    dev_shortfall = dev_share * len(tasks) - in_dev()
    for group in sorted(new, key=lambda group: derive_seed(0, "split", group[0])):
        if abs(dev_shortfall - size(group)) < abs(dev_shortfall):
            dev_shortfall -= size(group)
            splits |= dict.fromkeys(group, "dev")
        else:
            splits |= dict.fromkeys(group, "train")
    if dev_share and new and len(groups) > 1 and not in_dev():
        splits |= dict.fromkeys(min(new, key=size), "dev")

    if len(splits) > known:
        lists = {name: sorted(s for s in splits if splits[s] == name) for name in ("train", "dev")}
        write_json(out / SPLITS_FILE, {"format": FORMAT, **lists})
    return splits


def _linked_sources(tasks: Sequence[Task]) -> list[list[str]]:
    """Group the sources that the leak guard would refuse to have in different splits."""
    group_of = {source: [source] for source in map(source_of, tasks)}
    split = Split(tasks)
    for match in Index(split).same_material(split):
        first, second = (group_of[source_of(task)] for task in (match.task, match.other))
        if match.is_leak and first is not second:
            first += second
            group_of |= dict.fromkeys(second, first)
    return sorted(sorted(group) for source, group in group_of.items() if source == group[0])
