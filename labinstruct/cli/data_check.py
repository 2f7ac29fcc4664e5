from pathlib import Path

from labinstruct.benchmark.check import check
from labinstruct.benchmark.extent import extent, is_whole_benchmark
from labinstruct.benchmark.folder import some
from labinstruct.cli.printing import print_either
from labinstruct.progress import console, printable


def run(*, data: Path = Path("data"), json: bool = False) -> int:
    """List every problem of a data folder, and say whether it is the whole benchmark.

    Args:
        data: A data folder.
        json: Print one JSON document.
    """
    found = check(data)
    for problem in found.problems:
        console.print(printable(problem))
    lines = [extent(found.tasks), f"Problems: {len(found.problems) or 'none'}."]
    if waiting := found.without_first_frame:
        lines.append(f"Without a first frame, needed to generate: {some(waiting)}.")
    result = {
        "tasks": len(found.tasks),
        "items": sum(len(task.checklist) for task in found.tasks),
        "whole_benchmark": is_whole_benchmark(found.tasks),
        "problems": found.problems,
        "without_first_frame": waiting,
    }
    print_either(json, result, "\n".join(lines))
    return 2 if found.problems else 0
