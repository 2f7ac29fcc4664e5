"""How long each phase takes on several CPU processes, over an even share of its work.

python -m benchmarks.balance [OBJECTIVE]

Each process counts its transformer's passes, padding included. A pass is weighted by the cost of
Wan 2.2 A14B at its level. Between two barriers, the process with the most work sets the time.
"""

import json
import os
import shlex
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Any

from diffusers import WanTransformer3DModel

from labinstruct.distributed.torch_world import TorchWorld
from labinstruct.train.evaluation import HeldOutEvaluator
from labinstruct.train.rollout import GroupRewards, Rollouts
from labinstruct.train.update import Updater
from tests.support.data import write_tasks
from tests.support.pipelines import save_tiny_wan
from tests.support.processes import finish, start_ranks
from tests.support.runs import RECIPE
from tests.support.server import JudgeServer

PHASES = {
    "rollouts": (Rollouts, "sample"),
    "updates": (Updater, "update"),
    "evaluation": (HeldOutEvaluator, "_evaluate"),
}
TFLOP_BY_LATENT_FRAMES = {2: 239, 4: 942}
TIES = 0.3
# As in the shipped recipes, an update has six groups of eight videos, in batches of one.
FLAGS = shlex.split("""
--rollout.tasks-per-step 24 --rollout.group-size 8 --rollout.batch-size 1 --rollout.steps 2
--train.updates-per-step 4 --train.steps-per-round 1 --nft.kl 0 --grpo.kl 0 --eval.steps 2
--rollout.frames.L1 5 --rollout.frames.L2 13 --eval.frames.L1 5 --eval.frames.L2 13
""")


def count_passes(folder: Path) -> None:
    """In a process: append a line for each pass, with its phase and the barriers before it."""
    log = (folder / f"passes-{os.environ['RANK']}.jsonl").open("w", buffering=1)
    now: dict[str, Any] = {"phase": None, "barriers": 0}
    forward, gather = WanTransformer3DModel.forward, TorchWorld.gather

    def counted(model: Any, hidden_states: Any, **inputs: Any) -> Any:
        output = forward(model, hidden_states, **inputs)
        has_backward = getattr(output, "sample", output[0]).requires_grad
        cost = TFLOP_BY_LATENT_FRAMES[hidden_states.shape[2]] * (3 if has_backward else 1)
        log.write(json.dumps([now["phase"], now["barriers"], cost]) + "\n")
        return output

    def barrier(world: TorchWorld, items: Any) -> Any:
        now["barriers"] += 1
        return gather(world, items)

    def in_phase(phase: str, work: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *given, **named: now.update(phase=phase) or work(*given, **named)

    def advantages(group: GroupRewards) -> list[float]:
        is_tie = Random(group.slot).random() < TIES
        return [0.0 if is_tie else (-1.0) ** member for member in range(len(group.rewards))]

    WanTransformer3DModel.forward, TorchWorld.gather = counted, barrier
    GroupRewards.advantages = property(advantages)
    for phase, (owner, name) in PHASES.items():
        setattr(owner, name, in_phase(phase, getattr(owner, name)))


def durations(setup: Path, processes: int, flags: list[str]) -> dict[str, float]:
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        command = ["train", setup / "recipe.toml", "--out", folder / "run", *FLAGS, *flags]
        finish(start_ranks(processes, folder, *command, prepare=partial(count_passes, folder)))
        work: Any = defaultdict(lambda: defaultdict(float))
        for log in folder.glob("passes-*"):
            for phase, barriers, cost in map(json.loads, log.read_text().splitlines()):
                work[phase, barriers][log] += cost
    return {
        phase: sum(max(loads.values()) for (each, _), loads in work.items() if each == phase)
        for phase in PHASES
    }


if __name__ == "__main__":
    objective = ["--train.objective", sys.argv[1] if sys.argv[1:] else "nft"]
    with TemporaryDirectory() as scratch, JudgeServer() as server:
        setup = Path(scratch)
        save_tiny_wan(setup / "model", "plain")
        for split, tasks in {"train": 40, "dev": 11, "test": 30}.items():
            write_tasks(setup / split, split, Random(split).choices(["L1", "L2"], k=tasks))
        (setup / "recipe.toml").write_text(RECIPE.format(model="model", url=server.url))

        alone = durations(setup, 1, objective)
        print(f"| processes | weights | {' | '.join(PHASES)} |")
        for processes in (3, 4):
            for weights, shard in {"whole": "false", "sharded": "true"}.items():
                taken = durations(setup, processes, [*objective, "--model.shard", shard])
                ratios = (f"{taken[phase] * processes / alone[phase]:.2f}" for phase in PHASES)
                print(f"| {processes} | {weights} | {' | '.join(ratios)} |", flush=True)
