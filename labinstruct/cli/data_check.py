import logging
from pathlib import Path

from labinstruct.cli.printing import Output
from labinstruct.data.check import check
from labinstruct.data.coverage import describe_coverage, is_whole_benchmark, known_mix, mix
from labinstruct.data.folder import load_tasks, short_list
from labinstruct.data.groups import is_model_labelled, is_synthetic
from labinstruct.eval.summary import Number
from labinstruct.progress import printable
from labinstruct.report.document import Cell, Document, Table

logger = logging.getLogger(__name__)

KNOWN_MIX = (
    "In the Benchmark column, the levels come from the paper, and the other rows from three "
    "released tasks. To use all 204 tasks, pass their data folder as --benchmark."
)


def run(*, data: Path = Path("data"), benchmark: Path | None = None, json: bool = False) -> int:
    """List every problem of a data folder, and compare its mix of tasks with the benchmark's.

    Args:
        data: The data folder to check.
        benchmark: The official data folder, from which the benchmark's mix is computed.
            By default, the mix comes from the paper and from three released tasks.
        json: Print the result as one JSON document.
    """
    found = check(data)
    for problem in found.problems:
        logger.warning(printable(problem))
    whole = is_whole_benchmark(found.tasks)
    official = found.tasks if whole else []
    if benchmark:
        official = load_tasks(benchmark)
    own, theirs = mix(found.tasks), mix(official) if official else known_mix()
    unapproved = [task.id for task in found.tasks if is_model_labelled(task)]
    synthetic = [task.id for task in found.tasks if is_synthetic(task)]

    notes = [describe_coverage(found.tasks), f"Problems: {len(found.problems) or 'none'}."]
    if not is_whole_benchmark(official):
        notes.insert(0, f"--benchmark: {describe_coverage(official)}" if official else KNOWN_MIX)
    if unapproved:
        notes.append(f"Model-labelled tasks that are not yet approved: {len(unapproved):,}.")
    if synthetic:
        notes.append(f"Synthetic tasks, whose first frame an image model drew: {len(synthetic):,}.")
    if waiting := found.without_first_frame:
        notes.append(
            f"These tasks have no first frame, which generation needs: {short_list(waiting)}."
        )
    rows: list[list[Cell]] = [
        [kind[0].upper() + kind[1:], Number(share), Number(theirs[group][kind])]
        for group, shares in own.items()
        for kind, share in shares.items()
    ]
    table = Table("Tasks by level and items by kind, in %", ["", "This folder", "Benchmark"], rows)
    result = {
        "tasks": len(found.tasks),
        "items": sum(len(task.checklist) for task in found.tasks),
        "whole_benchmark": whole,
        "problems": found.problems,
        "without_first_frame": waiting,
        "model_labelled": unapproved,
        "synthetic": synthetic,
        "mix": own,
        "benchmark_mix": theirs,
        "notes": notes,
    }
    Output(json=json).show(Document(result, [], [table], notes))
    return 2 if found.problems else 0
