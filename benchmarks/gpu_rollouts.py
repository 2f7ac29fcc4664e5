"""Wan 2.2 5B with random weights on a GPU: seconds and memory, beside those of its rehearsal.

python -m benchmarks.gpu_rollouts
"""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from labinstruct.distributed.torch_world import TorchWorld
from labinstruct.runs.folder import FINAL
from labinstruct.train.plan import Plan
from labinstruct.train.planning.assumptions import Assumptions
from labinstruct.train.planning.dry_run import plan_with
from labinstruct.train.planning.hardware import Hardware
from labinstruct.train.planning.rehearsal import Work, rehearse_training
from labinstruct.train.policy import Policy
from labinstruct.train.recipe_file import load_recipe
from tests.support.wan_5b import REAL, save_wan_5b

RECIPE = Path(__file__).parents[1] / "recipes" / "wan2.2-ti2v-5b.toml"
GROUP = 2
# The recipe's rollouts at Level 2, and a few steps of a final evaluation video at Level 1.
BRIEF = {"rollout.group_size": GROUP, "final_eval.steps": 4, "model.dtype": "bfloat16"}


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._is_gpu = device.type == "cuda"
        self.seconds: dict[str, float] = {}
        self.gigabytes: dict[str, float] = {}
        """The peak, beyond what was held at the start. A CPU gives none."""

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        if self._is_gpu:
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
            held = torch.cuda.memory_allocated()
        started = time.perf_counter()
        yield
        if self._is_gpu:
            torch.cuda.synchronize()
            self.gigabytes[name] = (torch.cuda.max_memory_allocated() - held) / 1e9
        self.seconds[name] = time.perf_counter() - started


def compare(model: Path, scratch: Path, device: torch.device, keys: Mapping[str, Any]) -> str:
    absent = {f"data.{split}": str(scratch / split) for split in ("train", "dev", "test")}
    recipe = load_recipe(RECIPE, {"model.path": str(model), **absent, **BRIEF, **keys})
    plan = plan_with(Assumptions(scratch), recipe, scratch / "run", allow_leaks=False)
    long, short = plan.training_tasks[-1], plan.training_tasks[0]
    rehearsal = rehearse_training(
        plan.model,
        plan.recipe,
        {long.level: (long, plan.rollout_params(long))},
        {short.level: (short, plan.evaluation_plan(FINAL).params(short))},
    )
    group = rehearsal.groups[long.level]
    rehearsed = {
        "rollouts": group.sampling,
        "decoding": group.decoding,
        "update": group.update,
        "evaluation": rehearsal.videos[short.level],
    }
    watch = _measure(plan, device)
    rollout = (watch.seconds["rollouts"] + watch.seconds["decoding"]) / GROUP
    return "\n".join(
        [
            f"{'':<12}{'seconds':>10}{'rehearsed':>11}{'peak GB':>10}{'rehearsed':>11}",
            *(_row(name, watch, work) for name, work in rehearsed.items()),
            f"A rollout takes {rollout:.1f} s, and the stock pipeline {watch.seconds['stock']:.1f} "
            f"s at the same settings: a ratio of {rollout / watch.seconds['stock']:.2f}.",
        ]
    )


def _measure(plan: Plan, device: torch.device) -> Stopwatch:
    long, short = plan.training_tasks[-1], plan.training_tasks[0]
    policy, watch = Policy.load(plan, TorchWorld(device)), Stopwatch(device)
    family, params = policy.family, plan.rollout_params(long)
    family.generate(
        short, plan.rollout_params(short).model_copy(update={"steps": 1}), 0
    )  # warms up

    with watch.timing("stock"), policy.lora.disabled():
        family.generate(long, params, seed=0)
    flow = family.flow(long, params, family.encode(long, params))
    with watch.timing("rollouts"):
        trajectories = list(policy.objective.sample(flow, 0, range(GROUP)))
    with watch.timing("decoding"):
        for trajectory in trajectories:
            flow.decode(trajectory.latents)
    advantages = torch.linspace(-1, 1, GROUP, device=device)
    with watch.timing("update"):
        for loss in policy.objective.losses(flow, trajectories, advantages, on_policy=False):
            loss.values.sum().backward()
    with watch.timing("evaluation"):
        family.generate(short, plan.evaluation_plan(FINAL).params(short), seed=0)
    return watch


def _row(name: str, watch: Stopwatch, work: Work) -> str:
    seconds = 3600 * Hardware().hours(work.flops.sum())
    gigabytes = max(work.peak_bytes, work.vae_peak_bytes) / 1e9
    measured = f"{watch.gigabytes[name]:.1f}" if name in watch.gigabytes else "-"
    return f"{name:<12}{watch.seconds[name]:>10.1f}{seconds:>11.1f}{measured:>10}{gigabytes:>11.1f}"


if __name__ == "__main__":
    if torch.cuda.is_available():
        print(torch.cuda.get_device_name())
        with TemporaryDirectory() as temporary:
            gpu, folder = torch.device("cuda"), Path(temporary)
            save_wan_5b(folder / "model", REAL, gpu)
            print(compare(folder / "model", folder, gpu, {}))
    else:
        print("Skipped: it needs a GPU.")
