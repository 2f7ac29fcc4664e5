from pathlib import Path

from labinstruct.errors import InputError
from labinstruct.tools.author.review import approve


def run(folder: Path, tasks: tuple[str, ...], /) -> int:
    """Record that you have checked drafted tasks.

    A task that changes later is marked as model-labelled again.

    Args:
        folder: The folder that you passed to `labinstruct author` as --out.
        tasks: The ids of the tasks, or their folders under drafts/.
    """
    if not tasks:
        raise InputError(f"No task was given. Name those in {folder / 'drafts'} that you checked.")
    approve(folder, tasks)
    print(f"Approved: {len(set(tasks))}.")
    return 0
