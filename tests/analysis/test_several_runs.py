"""Seeds that pool into one row, named rows, overlaid curves, and figures."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from labinstruct.analysis.rows import open_rows
from labinstruct.eval.reader import Reader
from labinstruct.report.curves import Curves
from labinstruct.report.strips import median_tasks, strips_of
from tests.support.data import edit_json, frame_number
from tests.support.made_up_runs import write_best_of, write_run
from tests.support.reports import text_of
from tests.support.results import NAMES, write_benchmark, write_verdicts, zeros

BASE = range(9)


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_benchmark(tmp_path / "data")
    return tmp_path


@pytest.fixture
def ask(cli, here):
    """`a1`, `a2` and `a3` score 25, 50 and 75. `b1` and `b2` score 75 and 100."""
    for name, misses in {"a1": 9, "a2": 6, "a3": 3, "b1": 3, "b2": 0}.items():
        write_verdicts(here / name, zeros(*range(misses)))
    return lambda *arguments: cli(*arguments, "--data", "data")


@pytest.fixture
def runs(here):
    """From 25, `rl1` rises to 50 and 75, and `rl2` to 75 and 100. `sft` ends at 50."""
    write_run(here / "rl1", [BASE, range(6), range(3)], seed=1)
    write_run(here / "rl2", [BASE, range(3), ()], seed=2, gpus=8)
    write_run(here / "sft", [BASE, range(7), range(6)], rewarded=False, objective="sft")
    return here


def test_seeds_pool_into_one_named_row(ask):
    result = ask("leaderboard", "Ours, small=a1,a2,a3", "b1", "--json")
    single, ours = result.json["models"]
    assert (ours["model"], ours["seeds"], ours["pooled"]["overall"]) == ("Ours, small", 3, 50)
    assert [seed["pooled"]["overall"] for seed in ours["by_seed"].values()] == [25, 50, 75]
    assert (ours["coverage"]["total"], single["seeds"], single["by_seed"]) == (12, 1, None)
    assert "a1 25.0, a2 50.0, a3 75.0" in result.out
    assert ours["labels"] == ["unchecked", "recipes unchecked"]

    latex = ask("leaderboard", "R&D=a1,a2,a3", "b1", "--overall-only", "--format", "latex").out
    assert (latex.count(r"\begin{table}"), r"R\&D (unchecked; recipes" in latex) == (1, True)
    assert "& Seeds &" in latex


def test_seeds_that_disagree_widen_the_interval_of_the_same_means(ask, here):
    """As samples of one result, the same verdicts give the same mean for every task."""
    shutil.copytree("a1", "samples")
    for number in (2, 3):
        shutil.copytree(f"a{number}", f"samples/sample-{number}")
    for command in (["leaderboard"], ["compare", "b2"]):
        seeds, samples = (ask(*command, side, "--json").json for side in ("a1,a2,a3", "samples"))
        seeds, samples = (found.get("models", [found])[0] for found in (seeds, samples))
        assert seeds["pooled"] == pytest.approx(samples["pooled"])
        wide, narrow = (found["intervals"]["pooled"]["overall"] for found in (seeds, samples))
        assert wide[0] < narrow[0] - 10 < narrow[1] + 10 < wide[1]


def test_seeds_of_best_of_n_pool_their_chosen_videos(ask, here):
    for name, samples in {"e1": ("a1", "a3"), "e2": ("a2", "b2")}.items():
        write_best_of(here / name, here / "data", [here / sample for sample in samples])
    [row] = ask("leaderboard", "Best of 2=e1:best-of,e2:best-of", "--json").json["models"]
    assert (row["model"], row["pooled"]["overall"]) == ("Best of 2", 87.5)
    assert "best_of None, not 2" in ask("leaderboard", "e1:best-of,a2").err


def test_a_task_that_one_seed_lacks_is_left_out_of_a_difference_and_bounds_a_score(ask, here):
    (here / "a2" / f"{NAMES[0]}.json").unlink()
    result = ask("compare", "a1,a2,a3", "b1,b2", "--json")
    assert (result.status, result.json["coverage"]) == (1, {"judged": 11, "total": 12})
    assert result.json["pooled"]["overall"] == pytest.approx(100 * (5 - 1) / 11)
    assert f"a2, {NAMES[0]}" in result.err
    [row] = ask("leaderboard", "a1,a2,a3", "--json").json["models"]
    assert (row["pooled"], row["bounds"]["pooled"]) == (None, pytest.approx([50, 50 + 100 / 36]))


@pytest.mark.parametrize(
    "typed", ["x=a1,a2", " x = a1 , a2/ ,", "x=lr=1,s=1,lr=1,s=2", "x=~/a1,~/a2"]
)
def test_a_row_as_people_type_it(ask, here, typed, monkeypatch):
    monkeypatch.setenv("HOME", str(here))
    for seed in (1, 2):
        shutil.copytree(f"a{seed}", f"lr=1,s={seed}")
    [row] = ask("leaderboard", typed, "--json").json["models"]
    assert (row["model"], row["seeds"], row["pooled"]["overall"]) == ("x", 2, 37.5)


def test_a_folder_with_a_comma_and_an_equals_sign_is_one_result(ask):
    shutil.copytree("a1", "a2=a3,b1")
    [row] = ask("leaderboard", "a2=a3,b1", "--json").json["models"]
    assert (row["model"], row["pooled"]["overall"]) == ("a2=a3,b1", 25)


@pytest.mark.parametrize(
    ("rows", "said"),
    [
        (["a1,a1"], "the same result"),
        (["a3,b1"], "the same result"),
        (["a1,other"], "was judged by"),
        (["a1,a9"], "a9: no such"),
        (["x=a9"], "a9: no such"),
        (["x=a1", "x=a2"], "x is named twice"),
        (["=a1"], "NAME=RESULT"),
        (["x="], "NAME=RESULT"),
        (["x=."], "several models"),
        (["a1," * 100], "fewer seeds"),
    ],
)
def test_a_row_that_is_not_one_method_is_refused(ask, here, rows, said):
    write_verdicts(here / "other", judge="qwen")
    result = ask("leaderboard", *rows)
    assert (result.status, result.out, said in result.err) == (2, "", True)


def test_seeds_must_have_one_maker_and_different_videos(ask, here):
    def made(folder, video, **maker):
        origin = {"file": "gone", "fingerprint": video, "maker": {"model": "m", "steps": 8} | maker}
        for file in (here / folder).iterdir():
            edit_json(file, lambda saved: saved.update(video_origin=origin))
        result = ask("leaderboard", "a1,a2")
        return result.err + result.out

    made("a1", "one", adapter="x")
    assert "steps 4, not 8" in made("a2", "two", adapter="y", steps=4)
    assert "has_adapter None, not True" in made("a2", "two")
    assert "the same result" in made("a2", "one", adapter="x")
    assert "they have the same adapter" in made("a2", "two", adapter="x")
    assert "recipes unchecked" in made("a2", "two", adapter="y")


def test_runs_are_seeds_only_if_their_recipes_agree(cli, runs):
    pooled = cli("compare", "rl1:0", "rl1,rl2", "--json")
    assert (pooled.json["pooled"]["overall"], "recipes unchecked" in pooled.out) == (62.5, False)
    assert "not for a result of one seed" in pooled.out
    assert "train.objective is 'grpo' and 'sft'" in cli("leaderboard", "rl1,sft").err
    assert "rounds of one run" in cli("leaderboard", "rl1:1,rl1:2").err
    assert "the same result" in cli("leaderboard", "rl1:0,rl2:0").err
    assert "dev did not choose both" in cli("leaderboard", "rl1:1,rl2").err
    write_run(runs / "longer", [BASE, range(5), range(4)], seed=3, rounds=3)
    assert "train.rounds is 2 and 3" in cli("leaderboard", "rl1,longer").err
    write_run(runs / "unfinished", [BASE, range(5)], seed=4)
    assert "dev chose among 2 rounds and among 1" in cli("leaderboard", "rl1,unfinished").err
    edit_json(runs / "rl2/run.json", lambda run: run["recipe"].update(seed=1, wandb={"name": "x"}))
    assert "both were trained with the seed 1" in cli("leaderboard", "rl1,rl2").err
    edit_json(runs / "rl2/run.json", lambda run: run["inputs"].update(tasks="1"))
    edit_json(runs / "rl1/run.json", lambda run: run["inputs"].update(tasks="2"))
    assert "tasks is '2' and '1'" in cli("leaderboard", "rl1,rl2").err


@pytest.mark.parametrize("where", ["reward_code", "inputs"])
def test_a_code_fingerprint_of_an_earlier_release_is_the_same_code(cli, runs, where):
    def status(*fingerprints):
        for name, code in zip(("rl1", "rl2"), fingerprints, strict=True):
            edit_json(runs / name / "run.json", lambda r, c=code: r.update({where: {"mine": c}}))
        return cli("leaderboard", "rl1,rl2").status

    assert [status("own", "own+all"), status("own+all", "own")] == [0, 0]
    assert [status("own+all", "own+edited"), status("own", "other+all")] == [2, 2]


def test_equal_seeds_are_paired_in_any_order(cli, here):
    """Seed 2 is lucky for both methods, and `b` gains 25 in each seed."""
    for name, misses, seed in (("a1", 12, 1), ("a2", 3, 2), ("b1", 9, 1), ("b2", 0, 2)):
        write_run(here / name, [BASE, range(misses)], seed=seed, learning_rate=ord(name[0]))

    def compared():
        result = cli("compare", "a1,a2", "b2,b1", "--json")
        assert result.json["pooled"]["overall"] == 25
        return result.json["intervals"]["pooled"]["overall"][0] > 0, "paired seeds" in result.out

    assert compared() == (True, True)
    edit_json(here / "b2/run.json", lambda run: run["recipe"].update(seed=3))
    assert compared() == (False, False)


def test_curves_against_rounds_judge_calls_and_gpu_time(runs):
    def curves():
        return Curves(open_rows(["Base=rl1:0", "RL=rl1,rl2", "SFT=sft"], Reader()), Reader())

    rounds, calls, hours = curves().on_test
    assert rounds.lines["RL"] == [(0, 25), (1, 62.5), (2, 87.5)]
    assert (rounds.levels, rounds.lines["SFT"][-1]) == ({"Base": 25}, (2, 50))
    assert [x for x, _ in calls.lines["RL"]] == [0, 24, 48]
    assert (calls.levels, calls.lines["SFT"]) == ({"Base": 25, "SFT": 50}, [])
    assert hours.x_label == "GPU hours of training"
    assert [[x for x, _ in hours.lines[name]] for name in ("RL", "SFT")] == [[0, 3, 6], [0, 2, 4]]

    metrics = runs / "sft/metrics.jsonl"
    metrics.write_text(metrics.read_text().replace(', "time/gpus": 4', ""))
    minutes = curves().on_test[-1]
    assert (minutes.x_label, minutes.lines["RL"][-1]) == (
        "wall-clock minutes of training",
        (60, 87.5),
    )
    metrics.write_text(metrics.read_text().split("\n", 1)[1])  # its time would be too short
    assert curves().on_test[-1].lines["SFT"] == []


@pytest.mark.thorough
def test_a_report_of_several_runs_and_its_figures(cli, runs):
    rows = ["Base=rl1:0", r"_$\x$ <b>=sft", "RL=rl1,rl2"]
    result = cli("report", *rows, "--out", "paper", "--figures", "--tasks", "1, 002")
    assert result.out.split() == [
        "paper/report.html",
        *(
            f"paper/report-{name}.{kind}"
            for name in ("curves", "strips")
            for kind in ("pdf", "png")
        ),
    ]
    text = text_of(runs / "paper/report.html")
    assert (
        r"differ between the runs _$\x$ <b> RL train.objective sft grpo seed 0 1, 2 Scores" in text
    )
    assert "RL: The judge that gave these scores also gave the reward" in text
    assert "rl1:2 for RL" in text
    for name in ("curves", "strips"):
        pdf = (runs / f"paper/report-{name}.pdf").read_bytes()
        assert (b"/FontFile2" in pdf, b"/Type3" in pdf) == (True, False)
        picture = Image.open(runs / f"paper/report-{name}.png")
        assert (picture.width, np.asarray(picture.convert("L")).min() < 50) == (2025, True)


def test_a_strip_has_the_first_and_the_last_frame_and_its_videos_score(runs):
    [(task, strips)] = strips_of(open_rows(["rl2:0", "rl2"], Reader()), NAMES[:1])
    assert (task.id, [strip.overall for strip in strips]) == (NAMES[0], [0, 100])
    assert list(map(frame_number, strips[1].frames)) == [0, 2, 4, 5, 7]
    assert strips[1].times == [0, 0.5, 1, 1.25, 1.75]


def test_the_default_strips_show_the_median_gain_and_not_the_largest(ask):
    """On each level, three tasks gain 100 and three gain nothing."""
    results = open_rows(["a1", "a3"], Reader(Path("data")))
    assert median_tasks(results) == [NAMES[1], NAMES[10]]


def test_among_tasks_of_equal_gain_the_default_strip_has_a_typical_score(here):
    rows = [str(write_verdicts(here / name, zeros(2, 8))) for name in ("before", "after")]
    assert median_tasks(open_rows(rows, Reader(Path("data")))) == [NAMES[1], NAMES[7]]


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--figures", "--tasks", "99"], "matches 0 tasks"),
        (["--figures", "--tasks", "5"], "no such file"),
        (["--tasks", "1"], "--figures"),
        (["--groups", "1"], "RUN/rollouts"),
    ],
)
def test_a_wrong_choice_is_refused_before_anything_is_written(cli, here, flags, said):
    write_run(here / "rl", [BASE, ()])
    result = cli("report", "rl", "--out", "paper", *flags)
    assert (result.status, said in result.err, (here / "paper").exists()) == (2, True, False)


def test_a_run_without_rewards_has_a_report(cli, here):
    write_run(here / "sft", [BASE, range(6)], rewarded=False, objective="sft")
    assert cli("report", "sft").status == 0
    text = text_of(here / "sft/report.html")
    assert "Training loss" in text
    assert [word for word in ("reward", "groups of", "lost the rows") if word in text] == []
    assert "supervised" in cli("explain", "sft/rollouts").err
