"""A run's peak memory with ten times the rounds, and ten times the tasks, over a short run's.

python benchmarks/training_memory.py DEMO
"""

import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from peak_memory import peak_kib


def peak(demo: Path, rounds: int, training_tasks: int, held_out_tasks: int) -> int:
    """Every training task is drawn, in one round at the least."""
    with TemporaryDirectory() as folder:
        data = Path(shutil.copytree(demo / "data" / "train", Path(folder, "data")))
        for kind in ("specs", "checklists"):
            files = sorted((data / kind).iterdir())
            for file in set(files) - set(files[:: len(files) // training_tasks][:training_tasks]):
                file.unlink()
        flags = (
            f"--train.rounds {rounds} --train.steps-per-round {training_tasks // 8} "
            f"--eval.limit {held_out_tasks} --wandb.mode offline"
        )
        run = [demo / "recipe.toml", "--out", Path(folder, "run"), "--data.train", data]
        return peak_kib("train", *run, *flags.split())


if __name__ == "__main__":
    demo = Path(sys.argv[1])
    short = peak(demo, 2, 24, 20)
    print(f"20 rounds over 2: {peak(demo, 20, 24, 20) / short:.2f}")
    print(f"240 training and 200 test tasks over 24 and 20: {peak(demo, 2, 240, 200) / short:.2f}")
