"""What the demo gains on one seed, beside two controls. docs/measurements.md has the figures.

python benchmarks/sim_learning.py OUT SEED
"""

import json
import resource
import subprocess
import sys
import time
from pathlib import Path

import torch

from labinstruct import ChecklistReward, load_tasks
from labinstruct.models.loading import load_family
from labinstruct.models.registry import Model
from labinstruct.sim import SimJudge
from labinstruct.train.objectives.sampling import denoise

VIEWS = ("L1", "L2", "pooled")


def labinstruct(*arguments: object) -> None:
    command = [sys.executable, "-m", "labinstruct", *map(str, arguments)]
    subprocess.run(command, check=True, stdout=sys.stderr)


def test_overalls(run: Path) -> list[dict[str, float]]:
    """One entry per round."""
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [
        {view: round(row[f"test/{view}/overall"], 1) for view in VIEWS}
        for row in rows
        if "test/judged" in row
    ]


def from_zero_noise(demo: Path) -> float:
    """The base model's likeliest behaviour. Were it right, training would only remove noise."""
    model = Model.find(str(demo / "base"))
    family = load_family(model, torch.device("cpu"))
    tasks, videos = load_tasks(demo / "data" / "test"), []
    for task in tasks:
        params = model.params(task, model.defaults)
        flow = family.flow(task, params, family.encode(task, params))
        latents = denoise(flow, torch.zeros(1, *flow.latent_mask.shape))
        videos.append(flow.decode(latents)[0].pixels)
    rewards = ChecklistReward(SimJudge())(tasks, videos, fps=model.defaults.fps).rewards
    return round(100 * rewards.mean(), 1)


def main(out: Path, seed: int) -> None:
    demo, shuffled = out / f"seed-{seed}", out / f"seed-{seed}-shuffled"
    if demo.exists():
        sys.exit(f"{demo} exists, and a resumed run cannot be timed.")
    started = time.perf_counter()
    labinstruct("demo", "--out", demo, "--seed", seed)
    seconds = time.perf_counter() - started
    peak_kib = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss

    labinstruct("train", demo / "recipe.toml", "--out", shuffled, "--reward.shuffle", "true")
    with torch.no_grad():
        zero_noise = from_zero_noise(demo)
    result = {
        "seed": seed,
        "seconds": round(seconds),
        "peak_gb": round(peak_kib / 2**20, 2),
        "demo": test_overalls(demo),
        "shuffled": test_overalls(shuffled),
        "base_from_zero_noise": zero_noise,
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
