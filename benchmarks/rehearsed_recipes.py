"""Each shipped recipe's row of the table in docs/real-size.md. These are rehearsed, not measured.

python -m benchmarks.rehearsed_recipes
"""

from pathlib import Path
from tempfile import TemporaryDirectory

from labinstruct.estimate.assumptions import Assumptions
from labinstruct.estimate.dry_run import plan_with
from labinstruct.estimate.hardware import Hardware
from labinstruct.estimate.projection import Projection, project_training
from labinstruct.train.recipe_file import load_recipe
from tests.support.real_size import PIPELINES, write_configuration

RECIPES = Path(__file__).parents[1] / "recipes"
NODE = Hardware(gpus=6)  # what a node of eight has left beside a judge on two
MODELS = {name: name for name in PIPELINES} | {
    "wan2.1-i2v-14b-lightx2v": "wan2.1-i2v-14b",
    "wan2.2-i2v-a14b-4step": "wan2.2-i2v-a14b",
    "first-run": "wan2.2-i2v-a14b",
}
"""The architecture of each recipe that can be rehearsed."""


def rehearse(name: str, scratch: Path, hardware: Hardware = NODE) -> Projection:
    """With the benchmark's mix, whatever data lies in the checkout."""
    keys = {f"data.{split}": str(scratch / split) for split in ("train", "dev", "test")}
    keys["model.frozen_lora"] = ""  # once merged, it changes neither the memory nor the FLOPs
    keys["model.path"] = str(write_configuration(scratch / "model", MODELS[name]))
    recipe = load_recipe(RECIPES / f"{name}.toml", keys)
    plan = plan_with(Assumptions(scratch), recipe, scratch / "run", allow_leaks=False)
    return project_training(plan, hardware)


def table_row(name: str, projection: Projection) -> str:
    cells = [
        f"[{name}](../recipes/{name}.toml)",
        f"{projection.memory.peak_gb:.0f}",
        *(f"{NODE.hours(flops):,.0f}" for flops in projection.flops.values()),
        f"{projection.wall_hours / 24:.1f}",
    ]
    return f"| {' | '.join(cells)} |"


def recipe_note(projection: Projection) -> str:
    return (
        f"# Rehearsed, not measured, for six H100s: {projection.memory.peak_gb:.0f} GB on each, "
        f"{projection.gpu_hours:,.0f} GPU hours, and {projection.wall_hours / 24:.1f} days."
    )


def scaling_row(projection: Projection) -> str:
    gpus = projection.hardware.gpus
    waiting = 1 - projection.gpu_hours / gpus / projection.wall_hours
    days = projection.wall_hours / 24
    return f"| {gpus} | {projection.memory.peak_gb:.0f} | {days:.1f} | {100 * waiting:.0f} % |"


if __name__ == "__main__":
    for name in MODELS:
        with TemporaryDirectory() as temporary:
            projection = rehearse(name, Path(temporary))
        print(table_row(name, projection), recipe_note(projection), sep="\n", flush=True)
    for gpus in (8, 16, 64):
        with TemporaryDirectory() as temporary:
            print(scaling_row(rehearse("wan2.2-i2v-a14b", Path(temporary), Hardware(gpus=gpus))))
