"""Which sources are for training and which for dev. A source that has a place keeps it."""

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


class Places(Settings):
    format: int = FORMAT
    train: tuple[str, ...] = ()
    dev: tuple[str, ...] = ()


def read_places(out: Path) -> dict[str, str]:
    """The split, by source."""
    file = out / SPLITS_FILE
    places = read_record(Places, file, FORMAT) if file.exists() else Places()
    train, dev = ({source_name(name) for name in names} for names in (places.train, places.dev))
    if both := sorted(train & dev):
        raise InputError(f"{file} has {', '.join(both)} in both train and dev. Choose one.")
    return dict.fromkeys(train, "train") | dict.fromkeys(dev, "dev")


def place(out: Path, tasks: Sequence[Task], dev_share: float) -> dict[str, str]:
    """Give each new source a place, so that dev's share of the tasks comes near `dev_share`."""
    places = read_places(out)
    known, sizes = len(places), Counter(map(source_of, tasks))

    def size(sources: Sequence[str]) -> int:
        return sum(sizes[source] for source in sources)

    def in_dev() -> int:
        return size([source for source, split in places.items() if split == "dev"])

    groups, new = _inseparable(tasks), []
    for group in groups:
        if earlier := next((places[source] for source in group if source in places), None):
            places = dict.fromkeys(group, earlier) | places
        else:
            new.append(group)

    wanted = dev_share * len(tasks) - in_dev()
    for group in sorted(new, key=lambda group: derive_seed(0, "split", group[0])):
        is_nearer = abs(wanted - size(group)) < abs(wanted)
        wanted -= size(group) * is_nearer
        places |= dict.fromkeys(group, "dev" if is_nearer else "train")
    if dev_share and new and len(groups) > 1 and not in_dev():
        places |= dict.fromkeys(min(new, key=size), "dev")

    if len(places) > known:
        lists = {name: sorted(s for s in places if places[s] == name) for name in ("train", "dev")}
        write_json(out / SPLITS_FILE, {"format": FORMAT, **lists})
    return places


def _inseparable(tasks: Sequence[Task]) -> list[list[str]]:
    """The sources, joined wherever the leak guard would refuse to see them apart."""
    group_of = {source: [source] for source in map(source_of, tasks)}
    split = Split(tasks)
    for match in Index(split).same_material(split):
        first, second = (group_of[source_of(task)] for task in (match.task, match.other))
        if match.is_leak and first is not second:
            first += second
            group_of |= dict.fromkeys(second, first)
    return sorted(sorted(group) for source, group in group_of.items() if source == group[0])
