"""CPU time to score and report on 2,040 tasks, over that for 204, without the program's start.

python benchmarks/scoring_scale.py
"""

import io
import time
from contextlib import chdir, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

from inputs import write_tasks, write_verdicts, write_videos

from labinstruct.cli import main

COMMANDS = ("score --data data --verdicts v --json", "report v --data data --videos videos")
REPEATS = 3


def seconds(command: str) -> float:
    started = time.process_time()
    with redirect_stdout(io.StringIO()):
        assert main(command.split()) == 0
    return time.process_time() - started


def best_times(count: int) -> list[float]:
    with TemporaryDirectory() as folder, chdir(folder):
        tasks = write_tasks(Path("data"), count)
        write_videos(Path("videos"), tasks)
        write_verdicts(Path("v"), tasks)
        return [min(seconds(command) for _ in range(REPEATS)) for command in COMMANDS]


if __name__ == "__main__":
    for command, small, large in zip(COMMANDS, best_times(204), best_times(2040), strict=True):
        print(f"{command.split()[0]}: {large / small:.1f}")
