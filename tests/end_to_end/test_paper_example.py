"""examples/paper.sh, shrunk: two seeds, one round, four tasks and a barely trained model."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from labinstruct.sim.demo import prepare_demo
from labinstruct.sim.labs import EASY, Effort
from labinstruct.train.recipe_file import load_recipe, save_recipe

SCRIPT = Path(__file__).parents[2] / "examples" / "paper.sh"


@pytest.mark.slow
def test_the_script_makes_the_table_and_both_figures(tmp_path):
    lab, out = tmp_path / "the lab", tmp_path / "my results"
    hurried = replace(EASY, effort=Effort(clips=16, vae_steps=2, transformer_steps=2))
    small = {"rollout.tasks_per_step": "2", "rollout.group_size": "4"}
    save_recipe(lab / "recipe.toml", load_recipe(EASY.recipe, prepare_demo(lab, 0, small, hurried)))

    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    shrunk = {"SEEDS": "0 1", "ROUNDS": "1", "TASKS": "4", "PATH": path}
    subprocess.run([SCRIPT, out, lab], env=os.environ | shrunk, check=True)

    lines = (out / "paper/table.md").read_text().splitlines()
    rows = [line.split(" | ") for line in lines if "simulated lab) |" in line]
    names = sorted(row[0].removeprefix("| ").partition(" (")[0] for row in rows)
    assert names == ["Base", "Picked", "RL", "Supervised"]
    assert {(seeds, judged) for *_, seeds, judged, _rank, _tier in rows} == {("2", "4/4")}
    assert r"\toprule" in (out / "paper/table.tex").read_text()
    for figure in ("curves", "strips"):
        assert (out / f"paper/report-{figure}.pdf").read_bytes().startswith(b"%PDF")
        assert (out / f"paper/report-{figure}.png").read_bytes().startswith(b"\x89PNG")
