"""Wan 2.2 5B with random weights in bfloat16: a group's rollouts against the stock pipeline.

python -m benchmarks.gpu_rollouts
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from labinstruct import load_tasks
from labinstruct.models.catalogue import Model
from labinstruct.models.generation import Generation
from labinstruct.models.loading import Loading
from labinstruct.models.lora import Lora
from labinstruct.models.noise import Sde
from labinstruct.models.placement import place
from labinstruct.models.sampler import Sampler, Transition
from labinstruct.models.stock import load_family
from labinstruct.train.grpo import Grpo
from labinstruct.train.recipe import GrpoSettings
from tests.support.data import write_tasks
from tests.support.wan_5b import REAL, save_wan_5b

GROUP = 8
VIDEO = Generation(height=256, width=448, steps=10)


@contextmanager
def measured(name: str, seconds: dict[str, float]) -> Iterator[None]:
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    started = time.perf_counter()
    yield
    torch.cuda.synchronize()
    seconds[name] = (time.perf_counter() - started) / GROUP
    peak = torch.cuda.max_memory_allocated() / 1e9
    print(f"{name}: {seconds[name]:.2f} s per video, {peak:.1f} GB at the peak")


def main(folder: Path, device: torch.device) -> None:
    save_wan_5b(folder / "model", REAL, device)
    model = Model.find(str(folder / "model"))
    [task] = load_tasks(write_tasks(folder / "data", "t", ["L1"]))
    shot = model.shot(task, model.complete(VIDEO))
    family = load_family(model, device, "bfloat16")
    place(family, model.traits, device, Loading())
    family.generate(task, shot, seed=0)  # warms up

    seconds: dict[str, float] = {}
    with measured("Stock", seconds):
        for seed in range(GROUP):
            family.generate(task, shot, seed)

    family.transformers["transformer"].enable_gradient_checkpointing()
    sampler = Sampler(range(1, 2), Sde(0.9), batch_size=1)
    unchecked = GrpoSettings(ratio_tolerance=1e9)  # the distance is printed instead
    grpo = Grpo(unchecked, Lora(family, rank=64, alpha=128, seed=0), sampler)
    record: list[Transition] = []
    with measured("Rollout", seconds):
        flow = family.flow(task, shot, family.encode(task, shot))
        for latents in grpo.sample(flow, 0, range(GROUP), record):
            flow.decode(latents)
    with measured("Update", seconds):
        [loss] = grpo.losses(flow, record, torch.linspace(-1, 1, GROUP, device=device), fresh=True)
        loss.values.mean().backward()
    print(f"A rollout's time over a stock video's: {seconds['Rollout'] / seconds['Stock']:.2f}")
    print(f"The ratio's distance from 1: {loss.metrics['fresh_ratio_error'].max():.1e}")


if __name__ == "__main__":
    if torch.cuda.is_available():
        print(torch.cuda.get_device_name())
        with TemporaryDirectory() as temporary:
            main(Path(temporary), torch.device("cuda"))
    else:
        print("Skipped: it needs a GPU.")
