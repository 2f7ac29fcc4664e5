"""Trials of a sweep, with the flags and variables that `wandb agent` gives them."""

import json
import tomllib
from pathlib import Path

import pytest
import yaml
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

from labinstruct.train.monitor.sweep import as_typed, trial_folder, trial_keys
from labinstruct.train.monitor.wandb_parts import values_of
from labinstruct.train.recipe_file import load_recipe
from tests.support.processes import start
from tests.support.runs import Run
from tests.support.wandb_service import records

EXAMPLE = yaml.safe_load((Path(__file__).parents[2] / "examples/sweep.yaml").read_text())


def agents_flags(values):
    return create_sweep_command_args({"args": {k: {"value": v} for k, v in values.items()}})["args"]


@pytest.fixture
def in_sweep(monkeypatch):
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep1")
    monkeypatch.setenv("WANDB_RUN_ID", "trial1")


@pytest.mark.thorough
def test_trials_get_a_folder_and_the_agents_id_and_share_round_0(recipe, server, tmp_path):
    def trial(id_, values):
        values |= {"train.steps_per_round": 1, "wandb.mode": "offline"}
        (file := tmp_path / "config.yaml").write_text(
            yaml.safe_dump({key: {"value": value} for key, value in values.items()})
        )
        variables = {"SWEEP_ID": "s", "RUN_ID": id_, "PROJECT": "lab", "SWEEP_PARAM_PATH": file}
        environment = {f"WANDB_{name}": str(value) for name, value in variables.items()}
        command = ["train", recipe, "--out", tmp_path / "sweep", *agents_flags(values)]
        server.requests.clear()
        process = start(tmp_path / "log", *command, environment=environment)
        assert process.wait() == 0, process.output
        return Run(tmp_path / "sweep" / id_), process.output.count("evaluation is copied from")

    ends = {k: each.get("value", each.get("min")) for k, each in EXAMPLE["parameters"].items()}
    first, copied = trial("one", ends | {"rollout.group_size": 2})
    assert copied == 0
    described = records(first.path, "run")[0]
    assert (described.run_id, described.sweep_id, described.project) == ("one", "s", "lab")
    assert json.loads((first.path / "run.json").read_text())["id"] == "one"
    stored = tomllib.loads((first.path / "recipe.toml").read_text())
    assert (stored["train"]["learning_rate"], stored["wandb"]["project"]) == (0.001, "lab")
    summaries = [values_of(each.update) for each in records(first.path, "summary")]
    assert any(EXAMPLE["metric"]["name"] in summary for summary in summaries)
    assert "model" not in {artifact.type for artifact in records(first.path, "artifact")}

    assert trial("other", {"rollout.group_size": 2, "eval.steps": 2})[1] == 0
    second, copied = trial("two", {"rollout.group_size": 2, "seed": 5})
    assert (copied, second.untimed_rows[0]) == (2, first.untimed_rows[0])


def test_lists_tables_and_null_reach_the_recipe_as_the_sweep_means_them(in_sweep, tmp_path):
    (recipe := tmp_path / "recipe.toml").write_text(
        '[model]\npath = "m"\n[data]\ntrain = "a"\ntest = "b"\n'
        '[judge]\nmodel = "j"\nbase_url = "http://127.0.0.1/v1"\n[eval]\nlimit = 4'
    )
    values = {
        "train": {"learning_rate": 1e-5, "rounds": 7},
        "wandb.tags": ["a", "b"],
        "eval.limit": None,
        "reward.shuffle": True,
        "eval.negative_prompt": "[blurry] hands",
    }
    words = [word for flag in agents_flags(values) for word in as_typed(flag)]
    flags = dict(word.removeprefix("--").split("=") for word in words)
    found = load_recipe(recipe, trial_keys(flags))
    assert (found.train.learning_rate, found.train.rounds, found.eval.limit) == (1e-5, 7, None)
    assert (found.wandb.tags, found.reward.shuffle) == (("a", "b"), True)
    assert found.eval.negative_prompt == "[blurry] hands"


def test_only_a_trial_gets_a_folder_within_out(in_sweep, monkeypatch):
    assert trial_folder(None) == Path("runs/sweep1/trial1")
    assert trial_folder(Path("mine")) == trial_folder(Path("mine/trial1")) == Path("mine/trial1")
    monkeypatch.delenv("WANDB_SWEEP_ID")
    assert trial_folder(Path("mine")) == Path("mine")
