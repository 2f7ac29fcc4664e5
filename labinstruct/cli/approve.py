from pathlib import Path

from labinstruct.author.workshop import approve
from labinstruct.errors import InputError


def run(folder: Path, tasks: tuple[str, ...], /) -> int:
    """Record that you have checked drafted tasks. A later change makes them model-labelled again.

    Args:
        folder: The --out of `author`.
        tasks: Their ids, or their folders under drafts/.
    """
    if not tasks:
        raise InputError(f"Name the tasks that you have checked, from {folder / 'drafts'}.")
    approve(folder, tasks)
    print(f"Approved: {len(set(tasks))}.")
    return 0
