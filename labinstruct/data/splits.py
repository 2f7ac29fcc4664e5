"""Divide tasks between train and dev by source video, so that no footage is in both."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain

from labinstruct.data.groups import source_of, states_source
from labinstruct.data.leaks import (
    Match,
    Split,
    continuations,
    matches_between,
    near_copies,
    same_sources,
)
from labinstruct.seeds import derive_seed

Links = Callable[[Split, Split], Iterable[Match]]


def one_recording(ours: Split, theirs: Split) -> Iterator[Match]:
    """The leaks, and where no source is stated, the tasks with much the same view."""
    unstated = {task.id for task in (*ours.tasks, *theirs.tasks) if not states_source(task)}
    matches = chain(matches_between(ours, theirs), continuations(ours, theirs) if unstated else ())
    return (m for m in matches if m.is_leak or m.task.id in unstated or m.other.id in unstated)


def split_sources(
    whole: Split, dev_tasks: float, earlier: Mapping[str, str], links: Links = one_recording
) -> dict[str, str]:
    """Return "train" or "dev" for each source, with about `dev_tasks` tasks in dev.

    Sources that have `links` stay together, even if that leaves no dev. A source in `earlier` keeps
    its split. The result depends on no seed.
    """
    sizes = Counter(map(source_of, whole.tasks))
    copies = chain(same_sources(whole, whole), near_copies(whole, whole))
    groups = _joined([[source] for source in sizes], copies)
    groups = sorted(map(sorted, groups), key=lambda group: derive_seed(0, "split", group[0]))
    # Looking for all other links among all pairs would be slow, so only train and dev are compared.
    while True:
        splits = _assign(groups, sizes, dev_tasks, earlier)
        train, dev = (
            whole.part(task for task in whole.tasks if splits[source_of(task)] == name)
            for name in ("train", "dev")
        )
        joined = _joined(groups, links(train, dev)) if dev.tasks else groups
        if len(joined) == len(groups):
            return splits
        groups = joined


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


def _joined(groups: list[list[str]], matches: Iterable[Match]) -> list[list[str]]:
    """Join the groups of sources that a match connects, at the place of the earlier group."""
    groups = [list(group) for group in groups]
    place_of = {source: place for place, group in enumerate(groups) for source in group}
    for match in matches:
        first, second = sorted(place_of[source_of(task)] for task in (match.task, match.other))
        if first != second:
            place_of |= dict.fromkeys(groups[second], first)
            groups[first] += groups[second]
            groups[second] = []
    return [group for group in groups if group]
