"""`labinstruct demo`, hurried and at full length. test_learning.py has short learning runs."""

import json
import shutil
from dataclasses import replace

import pytest
from filelock import FileLock

from labinstruct.data.task import Level
from labinstruct.sim.data import SPLITS
from labinstruct.sim.demo import prepare_demo, student_keys
from labinstruct.sim.labs import EASY, Effort
from labinstruct.sim.pretraining import build_base_model
from labinstruct.train.recipe_file import load_recipe, save_recipe
from tests.support.processes import finish, start_ranks
from tests.support.runs import Run


@pytest.mark.thorough
@pytest.mark.parametrize(("name", "other"), [("easy", "hard"), ("hard", "easy")])
def test_the_demo_runs_from_end_to_end_on_a_barely_trained_model(
    cli, tmp_path, monkeypatch, name, other
):
    def hurried(folder, seed, lab):
        effort = Effort(clips=16, vae_steps=2, text_steps=2, transformer_steps=2)
        build_base_model(folder, seed, replace(lab, effort=effort))

    monkeypatch.setattr("labinstruct.sim.pretraining.build_base_model", hurried)
    monkeypatch.setattr("labinstruct.sim.judge.FALSE_YES", 0.9)  # so that a student has videos
    brief = {"train.rounds": 1, "train.steps_per_round": 1}
    monkeypatch.setattr("labinstruct.cli.demo.student_keys", lambda *a: student_keys(*a) | brief)
    for split, count in {"test": 2, "dev": 2, "train": 8}.items():
        monkeypatch.setitem(SPLITS, split, dict.fromkeys(Level, count))
    flags = ["--out", tmp_path, "--train.rounds", 1, "--train.steps-per-round", 1]
    flags += ["--lab", name]
    result = cli("demo", *flags, "--seed", 3)
    assert result.status == 0
    assert "Difference" in result.out
    assert "Warning" not in result.err
    assert "Simulated lab" in result.out
    assert "Simulated lab" in (tmp_path / "report.html").read_text()
    assert [row["round"] for row in Run(tmp_path).evaluations] == [0, 1]
    assert Run(tmp_path / "student-of-round-1").checkpoint().exists() == (name == "hard")
    assert "holds the demo of seed 3" in cli("demo", *flags, "--seed", 4).err
    assert f"of the {name} lab" in cli("demo", *flags, "--seed", 3, "--lab", other).err


@pytest.fixture
def demo(tmp_path_factory, tmp_path, worker_id):
    """The easy lab of seed 7, before training. It takes minutes, so all workers share one build."""
    root = tmp_path_factory.getbasetemp()
    built = (root if worker_id == "master" else root.parent) / "easy-lab"
    with FileLock(built.with_suffix(".lock")):
        prepare_demo(built, 7, {})
    copy = shutil.copytree(built, tmp_path / "demo")
    save_recipe(tmp_path / "easy.toml", load_recipe(EASY.recipe, prepare_demo(copy, 7, {})))
    return copy


def gain(run):
    before, *_, after = run.evaluations
    assert after["test/judged"] == 204
    return after["test/pooled/overall"] - before["test/pooled/overall"]


@pytest.mark.slow
def test_the_demos_recipe_learns_on_two_ranks(demo, run, tmp_path):
    command = ["train", tmp_path / "easy.toml", "--out", run.path, "--train.rounds", 1]
    finish(start_ranks(2, tmp_path, *command))
    assert gain(run) >= 20


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "--train.objective art --train.steps-per-round 6 --train.updates-per-step 8",
        "--train.objective sft --train.steps-per-round 40",
    ],
    ids=["art", "sft"],
)
def test_the_other_objectives_learn_with_the_demos_recipe(cli, demo, run, tmp_path, flags):
    assert len(list(demo.glob("data/train/video_clips/*.mp4"))) == 64
    command = ["train", tmp_path / "easy.toml", "--out", run.path, "--train.rounds", 1]
    assert cli(*command, *flags.split()).status == 0
    assert gain(run) >= 20


@pytest.mark.slow
def test_the_hard_labs_base_is_weak_and_its_student_needs_no_planner(cli, run):
    assert cli("demo", "--lab", "hard", "--out", run.path, "--seed", 3).status == 0
    base = json.loads((run.path / "eval/round-0000/test/scores.json").read_text())
    level_2 = [metrics["overall"] for task, metrics in base["tasks"].items() if "_L2_" in task]
    assert 15 <= base["pooled"]["overall"] <= 40
    assert level_2.count(0) > 0.6 * len(level_2)
    *_, student = Run(run.path / "student-of-round-1").evaluations
    assert student["test/pooled/overall"] >= base["pooled"]["overall"] + 45
    assert student["test/L2/overall"] >= 50


@pytest.mark.slow
def test_the_demo_learns_both_levels_and_only_a_fooled_judge_raises_the_alarm(cli, demo, tmp_path):
    assert cli("demo", "--out", demo, "--seed", 7).status == 0
    before, *_, after = Run(demo).evaluations
    gains = {
        v: after[f"test/{v}/overall"] - before[f"test/{v}/overall"] for v in ("pooled", "L1", "L2")
    }
    assert after["test/judged"] == 204
    assert gains["pooled"] >= 20
    assert min(gains.values()) > 10

    def alarms(out, judge):
        flags = ["--judge.model", judge, "--second-judge.model", "sim"]
        if judge == "sim-lenient":
            flags += ["--alarm.stop", "false", "--stop.ties", "false"]
        assert cli("train", demo / "recipe.toml", "--out", out, *flags).status == 0
        return [row["dev/second_judge/alarm"] for row in Run(out).evaluations]

    assert not any(alarms(demo, "sim"))
    assert not any(alarms(tmp_path / "last", "sim-last-frame"))  # lenient, but not exploited
    assert any(alarms(tmp_path / "lenient", "sim-lenient"))
