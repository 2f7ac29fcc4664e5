"""Wan 2.2 5B with random weights on a GPU: seconds and memory beside those of its rehearsal, and
a rollout and an update with each speed key beside the stock pipeline's.

python -m benchmarks.gpu_rollouts
"""

import gc
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch

from labinstruct.data.task import Task
from labinstruct.distributed.torch_world import TorchWorld
from labinstruct.errors import InputError
from labinstruct.estimate.accelerator import Work
from labinstruct.estimate.assumptions import Assumptions
from labinstruct.estimate.compute_cost import Hardware
from labinstruct.estimate.rehearsal import rehearsing_training
from labinstruct.runs.folder import FINAL
from labinstruct.train.plan import Plan
from labinstruct.train.policy import Policy
from labinstruct.train.recipe_file import load_recipe
from tests.support.sampling import losses_of_group
from tests.support.wan_5b import REAL, save_wan_5b

RECIPE = Path(__file__).parents[1] / "recipes" / "wan2.2-ti2v-5b.toml"
GROUP = 2
# The recipe's rollouts at Level 2, and a few steps of a final evaluation video at Level 1.
BRIEF = {"rollout.group_size": GROUP, "final_eval.steps": 4, "model.dtype": "bfloat16"}
BRIEF |= {"rollout.window_size": 1}  # an update draws one step of the window
TARGET = 0.7  # of the stock time
# cuDNN's attention needs no further package.
SPEED_KEYS = {
    "no key": {},
    "cudnn": {"model.attention_backend": "_native_cudnn"},
    "compile": {"model.compile": True},
    "float8": {"model.float8_weights": True},
}
# These take too long for `make test-gpu`, or need a package.
MORE_SPEED_KEYS = {
    "flash": {"model.attention_backend": "flash"},
    "cudnn+compile": SPEED_KEYS["cudnn"] | SPEED_KEYS["compile"],
}

Keys = Mapping[str, Any]


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._is_gpu = device.type == "cuda"
        self.seconds: dict[str, float] = {}
        self.gigabytes: dict[str, float] = {}
        """The peak, beyond what was held at the start. A CPU gives none."""
        self.peak_gigabytes = 0.0
        """The highest peak of all, with the weights."""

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
            peak = torch.cuda.max_memory_allocated()
            self.gigabytes[name] = (peak - held) / 1e9
            self.peak_gigabytes = max(self.peak_gigabytes, peak / 1e9)
        self.seconds[name] = time.perf_counter() - started


def compare(model: Path, scratch: Path, device: torch.device, keys: Keys) -> str:
    """Return a table of each phase, measured and rehearsed."""
    plan = _plan(model, scratch, keys)
    long, short = plan.training_tasks[-1], plan.training_tasks[0]
    with rehearsing_training(plan.model, plan.recipe) as (rehearsal, step):
        group = step.group(long, plan.rollout_params(long))
        video = rehearsal.video(short, plan.evaluation_plan(FINAL).params(short))
    rehearsed = {
        "rollouts": group.sampling,
        "decoding": group.decoding,
        "update": group.update,
        "evaluation": video,
    }
    policy = _load(plan, device)
    _generate(policy, plan, short, steps=1)  # warms up
    watch = _roll_out_and_update(policy, plan, long, GROUP, device)
    with watch.timing("evaluation"):
        policy.family.generate(short, plan.evaluation_plan(FINAL).params(short), seed=0)
    return "\n".join(
        [
            f"{'':<12}{'seconds':>10}{'rehearsed':>11}{'peak GB':>10}{'rehearsed':>11}",
            *(_row(name, watch, work) for name, work in rehearsed.items()),
        ]
    )


def compare_speed_keys(
    model: Path, scratch: Path, device: torch.device, keys: Keys, variants: Mapping[str, Keys]
) -> str:
    """Return a table of one Level 1 video's rollout and update, with each variant's keys."""
    stock = _time_stock(_plan(model, scratch, keys), device)
    lines = [
        f"{'':<15}{'rollout s':>10}{'ratio':>7}{'update s':>10}{'ratio':>7}{'peak GB':>9}"
        f"{'warm-up s':>11}",
        _speed_row("stock", stock, stock),
    ]
    for name, own in variants.items():
        try:
            plan = _plan(model, scratch, {**keys, **own})
            lines.append(_speed_row(name, _time_warm(_load(plan, device), plan, device), stock))
        except InputError as refusal:
            lines.append(f"{name:<15}refused: {str(refusal).splitlines()[0]}")
    return "\n".join([*lines, f"The target is a ratio of {TARGET} to the stock time."])


def _plan(model: Path, scratch: Path, keys: Keys) -> Plan:
    absent = {f"data.{split}": str(scratch / split) for split in ("train", "dev", "test")}
    recipe = load_recipe(RECIPE, {"model.path": str(model), **absent, **BRIEF, **keys})
    return Assumptions(scratch).plan(recipe, scratch / "run")


def _load(plan: Plan, device: torch.device) -> Policy:
    torch.compiler.reset()
    gc.collect()  # an earlier model would count towards this one's memory
    return Policy.load(plan, TorchWorld(device))


def _time_stock(plan: Plan, device: torch.device) -> Stopwatch:
    """Time the libraries as they come, without TF32.

    The rollout is a call of the pipeline, without an adapter. The pipeline cannot train, so the
    update is ours, with the adapter computing in float32 as peft has it.
    """
    with patch("labinstruct.models.lora.compute_in_base_precision"):
        policy = _load(plan, device)
    torch.backends.cuda.matmul.allow_tf32 = False
    watch, task = _time_warm(policy, plan, device), plan.training_tasks[0]
    with policy.lora.disabled():
        _generate(policy, plan, task, steps=1)  # warms up
        with watch.timing("rollouts"):
            _generate(policy, plan, task, plan.rollout_params(task).steps)
    watch.seconds["decoding"] = 0  # the pipeline's call includes it
    return watch


def _time_warm(policy: Policy, plan: Plan, device: torch.device) -> Stopwatch:
    """Do the work twice, because the first time chooses kernels and compiles."""
    task = plan.training_tasks[0]
    first, second = (_roll_out_and_update(policy, plan, task, 1, device) for _ in range(2))
    second.seconds["warm-up"] = sum(first.seconds.values())
    return second


def _roll_out_and_update(
    policy: Policy, plan: Plan, task: Task, videos: int, device: torch.device
) -> Stopwatch:
    family, params, watch = policy.family, plan.rollout_params(task), Stopwatch(device)
    flow = family.flow(task, params, family.encode(task, params))
    with watch.timing("rollouts"):
        started = policy.objective.start_group(flow, 0, range(videos))
        trajectories = [policy.objective.sample(flow, batch) for batch in started]
    with watch.timing("decoding"):
        for trajectory in trajectories:
            flow.decode(trajectory.latents)
    advantages = torch.linspace(-1, 1, videos, device=device)
    with watch.timing("update"):
        for loss in losses_of_group(policy.objective, flow, trajectories, advantages, False):
            loss.values.sum().backward()
    return watch


def _generate(policy: Policy, plan: Plan, task: Task, steps: int) -> None:
    params = plan.rollout_params(task).model_copy(update={"steps": steps})
    policy.family.generate(task, params, seed=0)


def _speed_row(name: str, watch: Stopwatch, stock: Stopwatch) -> str:
    row = f"{name:<15}"
    for phases in (["rollouts", "decoding"], ["update"]):
        own, theirs = (sum(each.seconds[phase] for phase in phases) for each in (watch, stock))
        row += f"{own:>10.2f}{own / theirs:>7.2f}"
    peak = f"{watch.peak_gigabytes:.1f}" if watch.gigabytes else "-"
    return f"{row}{peak:>9}{watch.seconds['warm-up']:>11.1f}"


def _row(name: str, watch: Stopwatch, work: Work) -> str:
    seconds = 3600 * Hardware().hours(work.flops)
    gigabytes = work.peak_bytes / 1e9
    measured = f"{watch.gigabytes[name]:.1f}" if name in watch.gigabytes else "-"
    return f"{name:<12}{watch.seconds[name]:>10.1f}{seconds:>11.1f}{measured:>10}{gigabytes:>11.1f}"


if __name__ == "__main__":
    if torch.cuda.is_available():
        print(torch.cuda.get_device_name())
        with TemporaryDirectory() as temporary:
            gpu, folder = torch.device("cuda"), Path(temporary)
            save_wan_5b(folder / "model", REAL, gpu)
            print(compare(folder / "model", folder, gpu, {}))
            variants = SPEED_KEYS | MORE_SPEED_KEYS
            print(compare_speed_keys(folder / "model", folder, gpu, {}, variants))
    else:
        print("Skipped: it needs a GPU.")
