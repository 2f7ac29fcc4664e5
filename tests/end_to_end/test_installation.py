"""The program as a process, and as a wheel without its extras."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from labinstruct.cli import COMMANDS
from tests.support.data import reply, write_json
from tests.support.wheel import copy_of_source

ROOT = Path(__file__).parents[2]
MODEL_LIBRARIES = {"diffusers", "torch", "transformers", "wandb"}


def modules_after(code):
    script = f"import sys\n{code}\nprint(*sys.modules, file=sys.stderr)"
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    return {name.split(".")[0] for name in done.stderr.split()}


def test_help_imports_nothing_heavy():
    loaded = modules_after("from labinstruct.cli import main; main(['--help'])")
    assert not loaded & {"av", "numpy", "openai", "pydantic", "rich", "torch", "tyro"}


@pytest.mark.thorough
def test_no_command_loads_a_model_library_before_it_has_checked_its_input():
    commands = (f"import labinstruct.cli.{name.replace(' ', '_')}" for name in COMMANDS)
    assert not modules_after("; ".join(["from labinstruct import *", *commands])) & MODEL_LIBRARIES


def test_reading_a_recipe_loads_no_model_library():
    loaded = modules_after(
        "from labinstruct.train.objective_settings import OBJECTIVES\n"
        "from labinstruct.train.recipe_file import SHIPPED, load_recipe\n"
        "files = list(SHIPPED.glob('*.toml'))\n"
        "recipes = [load_recipe(f, {'train.objective': o}) for f in files for o in OBJECTIVES]\n"
        "assert {recipe.is_supervised for recipe in recipes} == {True, False}"
    )
    assert not loaded & MODEL_LIBRARIES


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_explains_itself(cli, command):
    result = cli(*command.split(), "--help")
    assert result.status == 0
    assert f"labinstruct {command}" in result.out


def test_an_unknown_command(cli):
    assert (cli("trian").status, cli().status) == (2, 2)


@pytest.mark.thorough
def test_the_wheel_without_extras_scores_and_says_what_training_needs(data, tmp_path):
    source = copy_of_source(tmp_path / "source")
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    programs = tmp_path / "venv" / "bin"
    subprocess.run([programs / "pip", "install", "-q", "--no-compile", source], check=True)

    [package] = tmp_path.glob("venv/lib/*/site-packages/labinstruct")
    assert not (package.parent / "torch").exists()
    for pattern in ("*.css", "*.csv", "*.html", "*.jinja", "*.js", "*.pyi"):
        assert len(list(package.rglob(pattern))) == len(list((ROOT / "labinstruct").rglob(pattern)))

    def labinstruct(*arguments):
        command = [programs / "labinstruct", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    write_json(tmp_path / "v" / "t1_L1.json", reply())
    scored = labinstruct("score", "--data", data, "--verdicts", "v", "--level", "L1", "--json")
    assert json.loads(scored.stdout)["pooled"]["overall"] == 100
    assert {f.name for f in package.rglob("*.toml")} == {
        f.name for folder in ("recipes", "labinstruct/sim") for f in (ROOT / folder).glob("*.toml")
    }
    assert 'test = "data"' in labinstruct("train", "first-run", "--print-recipe").stdout
    for refused in (labinstruct("train", "recipe.toml", "--out", "run"), labinstruct("demo")):
        assert refused.returncode == 2
        assert 'pip install ".[train]"' in refused.stderr
