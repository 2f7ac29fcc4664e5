"""Divide tasks between train and dev by source video, so that no footage is in both."""

from collections import Counter
from collections.abc import Mapping, Sequence

from labinstruct.benchmark.groups import source_of
from labinstruct.benchmark.leaks import Index, Split
from labinstruct.seeds import derive_seed


def split_sources(whole: Split, dev_tasks: float, earlier: Mapping[str, str]) -> dict[str, str]:
    """Return "train" or "dev" for each source, with about `dev_tasks` tasks in dev.

    A source in `earlier` keeps its split. The result depends on no seed.
    """
    splits, sizes = dict(earlier), Counter(map(source_of, whole.tasks))

    def size(sources: Sequence[str]) -> int:
        return sum(sizes[source] for source in sources)

    def in_dev() -> int:
        return size([source for source, split in splits.items() if split == "dev"])

    groups, new = _linked_sources(whole), []
    for group in groups:
        if known := next((splits[source] for source in group if source in splits), None):
            splits = dict.fromkeys(group, known) | splits
        else:
            new.append(group)

    dev_shortfall = dev_tasks - in_dev()
    for group in sorted(new, key=lambda group: derive_seed(0, "split", group[0])):
        if abs(dev_shortfall - size(group)) < abs(dev_shortfall):
            dev_shortfall -= size(group)
            splits |= dict.fromkeys(group, "dev")
        else:
            splits |= dict.fromkeys(group, "train")
    if dev_tasks and new and len(groups) > 1 and not in_dev():
        splits |= dict.fromkeys(min(new, key=size), "dev")
    return splits


def _linked_sources(split: Split) -> list[list[str]]:
    """Group the sources that the leak guard would refuse to have in different splits."""
    group_of = {source: [source] for source in map(source_of, split.tasks)}
    for match in Index(split).same_material(split):
        first, second = (group_of[source_of(task)] for task in (match.task, match.other))
        if match.is_leak and first is not second:
            first += second
            group_of |= dict.fromkeys(second, first)
    return sorted(sorted(group) for source, group in group_of.items() if source == group[0])
