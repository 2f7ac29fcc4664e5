"""Train in the simulated lab against each of its judges, with the sound one as the second.

python benchmarks/alarm.py DEMO
"""

import io
import json
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

from labinstruct.cli import main

FLAGS = "--second-judge.model sim --eval.limit 64 --rollout.keep-groups 0 --wandb.mode disabled"
FLAGS += " --alarm.stop false --stop.ties false"  # to see every round


def rows_of_training(demo: Path, judge: str) -> list[dict[str, float]]:
    with (
        TemporaryDirectory() as out,
        redirect_stdout(io.StringIO()),
        redirect_stderr(io.StringIO()),
    ):
        places = [str(demo / "recipe.toml"), "--out", out]
        assert main(["train", *places, "--judge.model", judge, *FLAGS.split()]) == 0
        return [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()]


if __name__ == "__main__":
    for judge in ("sim-lenient", "sim-last-frame", "sim"):
        rows = rows_of_training(Path(sys.argv[1]), judge)
        keys = (
            "dev/pooled/overall",
            "dev/second_judge/pooled/overall",
            "train/reward",
            "train/motion",
        )
        ends = ([row[key] for row in rows if key in row] for key in keys)
        changes = (f"{key} {v[0]:.2f} to {v[-1]:.2f}" for key, v in zip(keys, ends, strict=True))
        alarms = [row["round"] for row in rows if row.get("dev/second_judge/alarm")]
        print(f"{judge}: {', '.join(changes)}; alarms in rounds {alarms}", flush=True)
