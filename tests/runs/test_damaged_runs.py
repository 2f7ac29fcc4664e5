"""A damaged or moved run resumes truly, or says what is missing."""

import json
import shutil

import pytest

from labinstruct.cli import main
from tests.support.runs import Run, arbitrary, assert_same_training, write_setup
from tests.support.server import JudgeServer

FLAGS = ["--train.rounds", "2", "--train.steps-per-round", "1"]


@pytest.fixture(scope="module")
def original(tmp_path_factory, tiny_wan):
    """One folder with a model, data, a recipe and a run of two rounds."""
    folder = tmp_path_factory.mktemp("original") / "project"
    shutil.copytree(tiny_wan(), folder / "model")
    with JudgeServer() as server:
        server.respond = arbitrary
        recipe = write_setup(folder, "model", server.url)
        assert main(["train", str(recipe), "--out", str(folder / "run"), *FLAGS]) == 0
        yield folder


@pytest.fixture
def run(original, tmp_path):
    """A copy of all that under another name."""
    return Run(shutil.copytree(original, tmp_path / "renamed") / "run")


@pytest.fixture
def train(cli, run):
    recipe = run.path.parent / "recipe.toml"
    return lambda *flags, out=run.path: cli("train", recipe, "--out", out, *FLAGS, *flags)


@pytest.fixture
def export(cli, run, tmp_path):
    return lambda: cli("export", run.path, "--out", tmp_path / "export")


@pytest.mark.slow
def test_a_run_resumes_after_its_project_is_renamed(train, run, tmp_path):
    (run.path / "eval/round-0002/test/scores.json").unlink()
    assert train("--train.rounds", 3).status == 0
    unbroken = Run(tmp_path / "unbroken")
    assert train("--train.rounds", 3, out=unbroken.path).status == 0
    assert_same_training(run, unbroken, 3)


@pytest.mark.parametrize("removed", ["checkpoints/latest", "checkpoints"])
def test_lost_checkpoints_do_not_allow_other_settings(train, run, removed):
    shutil.rmtree(run.path / removed)
    result = train("--train.objective", "nft", "--train.learning-rate", 0.5)
    assert result.status == 2
    assert "train.objective was 'grpo'" in result.err
    assert "train.learning_rate was 0.01" in result.err


def test_results_beyond_the_saved_state_are_named(train, run, original):
    shutil.rmtree(run.path / "checkpoints/latest")
    shutil.rmtree(run.checkpoint(2))
    result = train()
    assert (result.status, str(run.path / "eval/round-0002") in result.err) == (2, True)
    shutil.rmtree(run.path / "eval/round-0002")
    assert train().status == 0
    assert_same_training(run, Run(original / "run"), 2)


@pytest.mark.parametrize("has_origin", [True, False])
def test_scores_are_tied_to_their_adapter(cli, train, export, run, has_origin):
    files = [run.checkpoint(n) / "pytorch_lora_weights.safetensors" for n in (1, 2)]
    for file, content in zip(files, [file.read_bytes() for file in reversed(files)], strict=True):
        file.write_bytes(content)
    for file in run.path.glob("eval/*/*/scores.json") if not has_origin else ():
        file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 1, "origin": None}))
    for result in (export(), cli("leaderboard", run.path), cli("report", run.path), train()):
        assert (result.status, "is not that of round" in result.err) == (2, True)


def test_a_checkpoint_of_another_run_is_refused(train, run, tmp_path):
    assert train("--seed", 1, "--train.rounds", 1, out=tmp_path / "other").status == 0
    shutil.copytree(
        tmp_path / "other/checkpoints/latest", run.path / "checkpoints/latest", dirs_exist_ok=True
    )
    assert "saved by another run" in train().err


@pytest.mark.thorough
@pytest.mark.parametrize("round_", [0, 1, 2])
def test_a_lost_evaluation_is_named_and_made_again(train, export, run, original, round_):
    shutil.rmtree(run.path / f"eval/round-{round_:04}")
    result = export()
    assert (result.status, f"evaluation of round {round_} is missing" in result.err) == (2, True)
    assert train().status == export().status == 0
    assert_same_training(run, Run(original / "run"), 2)
    for video in (original / "run").glob("eval/*/*/videos/*/video.mp4"):
        assert (run.path / video.relative_to(original / "run")).read_bytes() == video.read_bytes()


def test_a_round_that_lost_its_checkpoint_too_is_named(train, export, run):
    shutil.rmtree(run.path / "eval/round-0001")
    shutil.rmtree(run.checkpoint(1))
    result = train()
    assert (result.status, "Round 1 has lost both" in result.err, export().status) == (0, True, 0)


def test_lost_rows_of_metrics_are_reported(train, run, original):
    (run.path / "metrics.jsonl").write_text("")
    assert "lost the rows of 2 of 2 steps" in train().err
    assert "lost the rows of 2 of 2 steps" in (run.path / "report.html").read_text()
    assert run.untimed_rows == [r for r in Run(original / "run").untimed_rows if "test/judged" in r]
