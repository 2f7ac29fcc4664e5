"""Assign each source video to train or dev. A source keeps its split when more are added."""

from pathlib import Path

from labinstruct.data.groups import is_synthetic, source_name, source_of
from labinstruct.data.leaks import Match, Split
from labinstruct.data.splits import one_recording, split_sources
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


def assign_splits(
    out: Path, whole: Split, dev_share: float
) -> tuple[dict[str, str], dict[str, str]]:
    """Assign the new sources, so that about `dev_share` of all tasks are in dev.

    Returns each task's split, and the reason for each task that splits.json would make leak.
    """
    tasks, links = whole.tasks, list[Match]()

    def find_links(train: Split, dev: Split) -> list[Match]:
        links[:] = one_recording(train, dev)
        return links

    earlier = read_splits(out)
    drawn = {}
    if not all(map(is_synthetic, tasks)):  # dev should be like the test set, which is real
        drawn = {source_of(task): "train" for task in tasks if is_synthetic(task)}
    splits = split_sources(whole, dev_share * len(tasks), drawn | earlier, find_links)
    if len(splits) > len(earlier):
        lists = {name: sorted(s for s in splits if splits[s] == name) for name in ("train", "dev")}
        write_json(out / SPLITS_FILE, {"format": FORMAT, **lists})
    sides = {task.id: splits[source_of(task)] for task in tasks}
    reasons: dict[str, str] = {}
    for link in links:
        if sides[link.task.id] != sides[link.other.id]:
            reason = (
                f"{link.task.id} in train and {link.other.id} in dev seem to be from one "
                f"recording: {link.reason}. Put the sources {source_of(link.task)} and "
                f"{source_of(link.other)} in one list of {out / SPLITS_FILE}, or name each file's "
                "recording in a `source` column."
            )
            reasons.setdefault(link.task.id, reason)
            reasons.setdefault(link.other.id, reason)
    return sides, reasons
