"""Divide tasks between train and dev by source video, so that no footage is in both."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from labinstruct.data.groups import source_of
from labinstruct.data.leaks import Index, Match, Split, feature_matches
from labinstruct.seeds import derive_seed


def split_sources(whole: Split, dev_tasks: float, earlier: Mapping[str, str]) -> dict[str, str]:
    """Return "train" or "dev" for each source, with about `dev_tasks` tasks in dev.

    Sources that the leak guard would refuse to have in different splits stay together. A source in
    `earlier` keeps its split. The result depends on no seed.
    """
    sizes = Counter(map(source_of, whole.tasks))
    groups = _joined([[source] for source in sizes], Index(whole).unedited_material(whole))
    groups = sorted(map(sorted, groups), key=lambda group: derive_seed(0, "split", group[0]))
    splits = _assign(groups, sizes, dev_tasks, earlier)
    # Comparing the features of all pairs would be slow, so only train and dev are compared.
    while True:
        joined = _joined(groups, _matches_with_dev(whole, splits))
        if len(joined) == len(groups):
            return splits
        groups, splits = joined, _assign(joined, sizes, dev_tasks, earlier)


def _assign(
    groups: list[list[str]], sizes: Mapping[str, int], dev_tasks: float, earlier: Mapping[str, str]
) -> dict[str, str]:
    """Fill dev with whole groups, in their order."""
    splits = dict(earlier)

    def size(sources: Sequence[str]) -> int:
        return sum(sizes.get(source, 0) for source in sources)

    def in_dev() -> int:
        return size([source for source, split in splits.items() if split == "dev"])

    new = []
    for group in groups:
        if known := next((splits[source] for source in group if source in splits), None):
            splits = dict.fromkeys(group, known) | splits
        else:
            new.append(group)

    dev_shortfall = dev_tasks - in_dev()
    for group in new:
        if abs(dev_shortfall - size(group)) < abs(dev_shortfall):
            dev_shortfall -= size(group)
            splits |= dict.fromkeys(group, "dev")
        else:
            splits |= dict.fromkeys(group, "train")
    if dev_tasks and new and len(groups) > 1 and not in_dev():
        splits |= dict.fromkeys(min(sorted(new), key=size), "dev")
    return splits


def _matches_with_dev(whole: Split, splits: Mapping[str, str]) -> Iterator[Match]:
    train, dev = (
        {task: own for task, own in whole.features.items() if splits[source_of(task)] == name}
        for name in ("train", "dev")
    )
    return feature_matches(train, dev)


def _joined(groups: list[list[str]], matches: Iterable[Match]) -> list[list[str]]:
    """Join the groups of sources that a leak connects, at the place of the earlier group."""
    groups = [list(group) for group in groups]
    place_of = {source: place for place, group in enumerate(groups) for source in group}
    for match in matches:
        first, second = sorted(place_of[source_of(task)] for task in (match.task, match.other))
        if match.is_leak and first != second:
            place_of |= dict.fromkeys(groups[second], first)
            groups[first] += groups[second]
            groups[second] = []
    return [group for group in groups if group]
