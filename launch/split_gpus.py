"""Divide a node's eight GPUs between the judge and the trainer, by the trainer's dry run.

node.sh calls this with the arguments of `labinstruct train`, and exports the variables that it
prints. JUDGE_GPUS and TRAIN_GPUS keep their values if they are set.
"""

import json
import math
import os
import subprocess
import sys
from typing import Any

NODE = [str(number) for number in range(8)]
BAD_INPUT = 2


def main(arguments: list[str]) -> None:
    judge, train = listed("JUDGE_GPUS"), listed("TRAIN_GPUS")
    per_copy = int(os.environ.get("JUDGE_TENSOR_PARALLEL") or 0)
    if not judge:
        judge, per_copy = gpus_for_the_judge(arguments, train, per_copy)
    train, per_copy = train or others(judge), per_copy or 1
    if not train:
        refuse("JUDGE_GPUS leaves no GPU for training. List fewer, or set TRAIN_GPUS too.")
    if len(judge) % per_copy:
        refuse(f"JUDGE_GPUS must list a multiple of JUDGE_TENSOR_PARALLEL ({per_copy}) GPUs.")
    print(f"JUDGE_GPUS={','.join(judge)} TRAIN_GPUS={','.join(train)}", end=" ")
    print(f"JUDGE_TENSOR_PARALLEL={per_copy}")


def gpus_for_the_judge(
    arguments: list[str], train: list[str], per_copy: int
) -> tuple[list[str], int]:
    """Return the judge's GPUs, and the number of them that one copy of it takes."""
    free = others(train or NODE[:1])
    planned = len(train or free)
    load = served_judge(arguments, planned)
    per_copy = per_copy or load.get("gpus_per_copy", 1)
    if per_copy > len(free):
        refuse(
            f"One copy of the judge takes {per_copy} GPU(s), and training leaves {len(free)}. "
            "Set JUDGE_GPUS, or serve the judge on another node."
        )
    if (busy := load.get("busy_gpus")) is None:
        say(f"The dry run has no estimate of the judge's load, so it gets {per_copy} GPU(s).")
        return free[-per_copy:], per_copy
    if not train:  # each GPU that judges makes no videos, which lowers the load
        busy = len(NODE) * busy / (busy + planned)
    count = per_copy * min(math.ceil(busy / per_copy), len(free) // per_copy)
    say(f"By the dry run's estimate, the judge gets {count} GPU(s), and its load is {busy:.2f}.")
    if busy > count:
        say("No more GPUs are free for it, so training will wait for the judge.")
    return free[-count:], per_copy


def served_judge(arguments: list[str], gpus: int) -> dict[str, Any]:
    say("A dry run estimates the judge's load. To skip it, set JUDGE_GPUS.")
    command = [sys.executable, "-m", "labinstruct", "train", "--dry-run", "--json"]
    command += ["--gpus", str(gpus), *(word for word in arguments if word != "--smoke")]
    dry_run = subprocess.run(command, capture_output=True, text=True)
    # After its estimates, a dry run fails to reach the judge, which is not up yet.
    try:
        return json.loads(dry_run.stdout)["served_judge"] or {}
    except ValueError:
        print(dry_run.stdout + dry_run.stderr, end="", file=sys.stderr)
    if dry_run.returncode == BAD_INPUT:  # the run would say the same, after the judge has loaded
        sys.exit(BAD_INPUT)
    return {}


def listed(variable: str) -> list[str]:
    return os.environ.get(variable, "").replace(",", " ").split()


def others(taken: list[str]) -> list[str]:
    return [gpu for gpu in NODE if gpu not in taken]


def say(message: str) -> None:
    print(f"node.sh: {message}", file=sys.stderr, flush=True)


def refuse(message: str) -> None:
    say(message)
    sys.exit(BAD_INPUT)


if __name__ == "__main__":
    main(sys.argv[1:])
