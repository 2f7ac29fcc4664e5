"""The hours of the commands in the night recipe's header. They are rehearsed, not measured.

python -m benchmarks.rehearsed_night
"""

import io
import json
import re
import shlex
from contextlib import chdir, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.rehearsed_recipes import NODE, RECIPES
from labinstruct.cli import main
from labinstruct.estimate.assumptions import TASKS_PER_LEVEL
from tests.support.real_size import QWEN_3_5_27B, write_configuration

NIGHT = RECIPES / "wan2.2-night.toml"


def header_commands() -> list[list[str]]:
    """Return the arguments of the run, its export, the teacher's evaluation and the student."""
    text = NIGHT.read_text().replace("\\\n#", "")
    return [shlex.split(line) for line in re.findall(r"^# +labinstruct (.*)", text, re.MULTILINE)]


def dry_runs(scratch: Path) -> list[dict[str, Any]]:
    """Return those of the run, the teacher's evaluation and the student, on the assumed tasks."""
    run, _, teacher, student = header_commands()
    model = write_configuration(scratch / "model", "wan2.2-i2v-a14b")
    QWEN_3_5_27B.save_pretrained(scratch / "judge")

    def dry_run(command: list[str], *missing: str) -> dict[str, Any]:
        """The flags that are `missing` name what an earlier command makes."""
        kept = [w for n, w in enumerate(command) if not {w, command[n - 1]} & {*missing}]
        sizes = ["--model.path" if command[0] == "train" else "--model", model, "--gpus", NODE.gpus]
        flags = [*sizes, "--judge.model", scratch / "judge", "--dry-run", "--json"]
        with chdir(scratch), redirect_stdout(io.StringIO()) as printed:
            assert main([*kept, *map(str, flags)]) == 0
        return json.loads(printed.getvalue())

    return [
        dry_run(run),
        dry_run(teacher, "--data", "--lora"),
        dry_run(student, "--data.clips", "--lora.init"),
    ]


def hours_of(dry: list[dict[str, Any]]) -> list[float]:
    """Without data, `eval` assumes the benchmark's size, so it is scaled to the training set's."""
    run, teacher, student = (each["total_hours"] for each in dry)
    return [run, teacher * 2 * TASKS_PER_LEVEL["train"] / dry[1]["videos"], student]


def header_notes(hours: list[float]) -> list[str]:
    run, teacher, student = hours
    return [
        f"With the judge and the planner on two more, the run takes {run:.1f} hours.",
        f"They take {teacher:.1f} and {student:.1f} hours, and all four {sum(hours):.1f}.",
    ]


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        dry = dry_runs(Path(temporary))
    print(json.dumps(dry, indent=1), *header_notes(hours_of(dry)), sep="\n")
