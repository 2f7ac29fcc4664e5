"""The passes and encodings that a group shares, beside videos that are each made alone.

python benchmarks/saved_work.py DEMO
"""

import sys
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
from demo_runs import train_on

from labinstruct import load_tasks
from labinstruct.models.families.wan import Wan
from labinstruct.models.loading import load_family
from labinstruct.models.lora import Lora
from labinstruct.models.registry import Model
from labinstruct.models.settings import GenerationSettings
from labinstruct.train.config import RolloutSettings
from labinstruct.train.objectives.grpo import Grpo, GrpoSettings


def passes(demo: Path, group_sizes: list[int]) -> Counter[str]:
    """Per video and guidance branch: 8 steps, noise on step 1, no KL."""
    model, task = Model.find(str(demo / "base")), load_tasks(demo / "data" / "train")[0]
    family, counts = load_family(model, torch.device("cpu")), Counter[str]()
    params = model.params(task, GenerationSettings(steps=8, guidance=3).over(model.defaults))
    flow = family.flow(task, params, family.encode(task, params))
    rollout = RolloutSettings(window_start=1, window_size=1, batch_size=4)
    grpo = Grpo(GrpoSettings(kl=0), rollout, Lora(family, rank=8, alpha=8, seed=0), 1e-3)

    def count(_: Any, __: Any, output: Any) -> None:
        counts["forward"] += len(output.sample)
        if output.sample.requires_grad:
            output.sample.register_hook(lambda gradient: counts.update(backward=len(gradient)))

    family.transformers["transformer"].register_forward_hook(count)
    for size in group_sizes:
        for started in grpo.start_group(flow, 0, range(size)):
            for example in grpo.sample(flow, started).examples:
                [loss] = grpo.losses(flow, example, torch.randn(len(example.members)), True)
                loss.values.sum().backward()
    return counts


def encodings(demo: Path) -> str:
    """Over several passes through the 64 dev tasks."""
    changes = {"data.train": str(demo / "data" / "dev"), "data.dev": str(demo / "data/train")}
    changes |= {"eval.limit": 2, "train.rounds": 1, "train.steps_per_round": 16}
    with (
        TemporaryDirectory() as out,
        patch.object(Wan, "encode", autospec=True, side_effect=Wan.encode) as encode,
    ):
        *_, step, _ = train_on(demo, Path(out), changes)
    tasks = {call.args[1].id for call in encode.mock_calls}
    return f"{encode.call_count} for {step['train/rollouts']} rollouts of {len(tasks)} tasks"


if __name__ == "__main__":
    demo = Path(sys.argv[1])
    print(f"Passes for a group of 16: {dict(passes(demo, [16]))}")
    print(f"Passes for 16 videos made alone: {dict(passes(demo, [1] * 16))}")
    print(f"Encodings: {encodings(demo)}")
