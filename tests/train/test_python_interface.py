"""`train` and `evaluate` from Python, the keys that shape an update, --debug and --help."""

import asyncio
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from labinstruct import ApiJudge, InputError
from labinstruct.eval import evaluate
from labinstruct.train import train as train_from_python
from labinstruct.train.objective_settings import OBJECTIVES


@pytest.mark.thorough
def test_both_return_what_their_folders_hold_inside_an_event_loop(
    recipe, run, server, tiny_wan, tmp_path
):
    async def notebook_cell():
        result = train_from_python(str(recipe), out=str(run.path), overrides={"train.rounds": 2})
        common = {"model": tiny_wan(), "data": tmp_path / "test", "lora": result.checkpoint}
        return result, evaluate(**common, judge=ApiJudge("vlm", server.url), out=tmp_path / "eval")

    result, scores = asyncio.run(notebook_cell())
    overalls = [row["test/pooled/overall"] for row in run.evaluations]
    assert [each.pooled.overall for each in result.test.values()] == overalls
    assert result.checkpoint == run.checkpoint(result.best_round)
    saved = json.loads((tmp_path / "eval" / "scores.json").read_text())
    assert scores.pooled.overall == saved["pooled"]["overall"]
    assert (scores.L1.judged, scores.L2.total, scores.unjudged) == (1, 1, {})


def test_training_works_outside_the_main_thread(recipe, run):
    with ThreadPoolExecutor() as pool:
        result = pool.submit(train_from_python, recipe, out=run.path).result()
    assert result.best_round == 1


def test_bad_arguments_raise_input_errors(recipe, run, data, tiny_wan):
    with pytest.raises(InputError, match="rounds"):
        train_from_python(recipe, out=run.path, overrides={"train.round": 2})
    with pytest.raises(InputError, match="not a judge"):
        evaluate(model=tiny_wan(), data=data, judge=ApiJudge, out=run.path)


@pytest.mark.thorough
def test_the_learning_rate_warms_up_and_only_the_targets_are_adapted(train, run):
    flags = ["--train.steps-per-round", 3, "--train.warmup-steps", 2]
    assert train(*flags, "--lora.target-modules", "to_q, to_v").status == 0
    assert [row["train/learning_rate"] for row in run.steps] == [0.005, 0.01, 0.01]
    assert {name.split(".")[-3] for name in run.adapter()} == {"to_q", "to_v"}


def test_a_target_that_matches_no_layer_is_refused(train):
    result = train("--lora.target-modules", "to_q,query")
    assert (result.status, "query" in result.err) == (2, True)


@pytest.mark.slow
def test_an_objective_that_cannot_be_imported_breaks_no_other(recipe):
    program = (
        "import sys; sys.modules['labinstruct.train.objectives.nft'] = None\n"
        "from pathlib import Path\n"
        "from labinstruct.train.plan import Plan\n"
        "from labinstruct.train.recipe_file import load_recipe\n"
        "for name in ('grpo', 'nft'):\n"
        "    Plan.of(load_recipe(Path(sys.argv[1]), {'train.objective': name}), Path('unused'))\n"
        "    print(name)\n"
    )
    done = subprocess.run([sys.executable, "-c", program, recipe], capture_output=True, text=True)
    assert done.stdout == "grpo\n"
    assert "importing labinstruct.train.objectives.nft failed" in done.stderr


def test_debug_shows_the_traceback_and_keeps_the_exit_status(cli, tmp_path):
    command = ["score", "--verdicts", tmp_path / "missing"]
    plain, debug = cli(*command), cli(*command, "--debug")
    assert (plain.status, "Traceback" in plain.err) == (2, False)
    assert (debug.status, "Traceback" in debug.err, plain.err in debug.err) == (2, True, True)


def test_flags_show_their_types_and_choices(cli):
    shown = cli("train", "--help").out
    for flag in ("--train.rounds INT", "--train.learning-rate FLOAT", "--rollout.noise {sde,cps}"):
        assert flag in shown
    assert f"--train.objective {{{','.join(OBJECTIVES)}}}" in shown
