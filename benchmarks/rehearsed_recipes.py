"""Each shipped recipe's row of the table in docs/gpus.md. These are rehearsed, not measured.

python -m benchmarks.rehearsed_recipes
"""

from pathlib import Path
from tempfile import TemporaryDirectory

from labinstruct.estimate.assumptions import Assumptions
from labinstruct.estimate.compute_cost import ComputeCost, Hardware
from labinstruct.estimate.projection import project_training
from labinstruct.train.recipe_file import load_recipe
from tests.support.real_size import PIPELINES, write_configuration

RECIPES = Path(__file__).parents[1] / "recipes"
NODE = Hardware(gpus=6)  # what a node of eight has left beside a judge on two
ONE_GPU = Hardware(gpu_memory=24, tflops=66)  # 40 % of an RTX 4090's peak
MODELS = {name: name for name in PIPELINES} | {
    "wan2.1-i2v-14b-lightx2v": "wan2.1-i2v-14b",
    "wan2.2-i2v-a14b-4step": "wan2.2-i2v-a14b",
    "first-run": "wan2.2-i2v-a14b",
    "wan2.2-night": "wan2.2-i2v-a14b",
}
"""The architecture of each recipe that can be rehearsed on a node."""
ALL_MODELS = MODELS | {"one-gpu": "wan2.2-ti2v-5b"}


def rehearse(name: str, scratch: Path, hardware: Hardware = NODE) -> ComputeCost:
    """With the benchmark's mix, whatever data lies in the checkout."""
    keys = {f"data.{split}": str(scratch / split) for split in ("train", "dev", "test")}
    keys["model.frozen_lora"] = ""  # once merged, it changes neither the memory nor the FLOPs
    keys["model.path"] = str(write_configuration(scratch / "model", ALL_MODELS[name]))
    recipe = load_recipe(RECIPES / f"{name}.toml", keys)
    plan = Assumptions(scratch).plan(recipe, scratch / "run")
    return project_training(plan, hardware)


def table_row(name: str, cost: ComputeCost) -> str:
    cells = [
        f"[{name}](../recipes/{name}.toml)",
        f"{cost.peak_gb:.0f}",
        *(f"{NODE.hours(flops):,.0f}" for flops in cost.flops.values()),
        f"{cost.wall_hours / 24:.1f}",
    ]
    return f"| {' | '.join(cells)} |"


def recipe_note(cost: ComputeCost) -> str:
    return (
        f"# Rehearsed, not measured, for six H100s: {cost.peak_gb:.0f} GB on each, "
        f"{cost.gpu_hours(NODE):,.0f} GPU hours, and {cost.wall_hours / 24:.1f} days."
    )


def one_gpu_note(cost: ComputeCost) -> str:
    return (
        f"# Rehearsed, not measured, for one RTX 4090: {cost.peak_gb:.1f} GB, "
        f"{cost.host_gb:.0f} GB on the host, and {cost.wall_hours / 24:.1f} days."
    )


def scaling_row(cost: ComputeCost, hardware: Hardware) -> str:
    days, waiting = cost.wall_hours / 24, cost.waiting_share(hardware)
    return f"| {hardware.gpus} | {cost.peak_gb:.0f} | {days:.1f} | {100 * waiting:.0f} % |"


if __name__ == "__main__":
    for name in MODELS:
        with TemporaryDirectory() as temporary:
            cost = rehearse(name, Path(temporary))
        print(table_row(name, cost), recipe_note(cost), sep="\n", flush=True)
    with TemporaryDirectory() as temporary:
        print(one_gpu_note(rehearse("one-gpu", Path(temporary), ONE_GPU)))
    for hardware in (Hardware(gpus=gpus) for gpus in (8, 16, 64)):
        with TemporaryDirectory() as temporary:
            print(scaling_row(rehearse("wan2.2-i2v-a14b", Path(temporary), hardware), hardware))
