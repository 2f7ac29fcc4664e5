"""An objective that a user names by its import path: the reward-weighted example."""

import shutil
from pathlib import Path

import pytest
import torch

from labinstruct.train.recipe_file import load_recipe
from tests.support.processes import finish, start_ranks
from tests.support.runs import Run

EXAMPLE = Path(__file__).parents[2] / "examples" / "my_objective.py"
SMALL = ["--train.steps-per-round", 1, "--eval.limit", 1, "--eval.steps", 2, "--rollout.steps", 2]


@pytest.fixture
def code(recipe):
    """A copy of the example, which the recipe names relative to itself."""
    own = '[objective]\nMax-Weight = 1\n\n[train]\nobjective = "mine.py:RewardWeighted"'
    recipe.write_text(recipe.read_text().replace("[train]", own))
    return Path(shutil.copy(EXAMPLE, recipe.with_name("mine.py")))


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def test_it_trains_resumes_only_unchanged_and_is_read_without_its_code(
    train, cli, run, code, tmp_path
):
    result = train(*SMALL, "--objective.max-weight", 0.5)
    assert result.status == 0, result.err
    assert run.steps[0]["train/flow_loss"] > 0
    assert all(weight.any() for weight in run.adapter().values())

    assert "objective.max_weight was 0.5 and is now 1.0" in train(*SMALL).err
    moved = code.rename(tmp_path / "dev" / code.name)
    again = [*SMALL, "--objective.max_weight=0.5", "--train.objective", f"{moved}:RewardWeighted"]
    edit(moved, "clamp(0,", "clamp(-1,")
    assert "the content of train.objective changed" in train(*again).err
    edit(moved, "clamp(-1,", "clamp(0,")
    edit(moved, "# [B]", "# one for each video")
    assert train(*again, "--train.rounds", 2).status == 0
    assert len(run.steps) == 2

    moved.write_text(f"open({str(tmp_path / 'imported')!r}, 'w')")
    assert cli("export", f"{run.path}:2", "--out", tmp_path / "export").status == 0
    assert cli("report", run.path, "--out", tmp_path / "report.html").status == 0
    assert load_recipe(run.path / "recipe.toml", {}).objective == {"max_weight": 0.5}
    assert not (tmp_path / "imported").exists()
    card = (tmp_path / "export" / "README.md").read_text()
    assert 'objective = "mine.py:RewardWeighted"' in card
    assert "[objective]\nmax_weight = 0.5" in card
    assert "weighted regression" in card


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("class RewardWeighted", "class Other", "defines no RewardWeighted"),
        ("import torch\n", "import troch\n", "No module named 'troch'"),
        ("def sample(", "def sampel(", "lacks sample"),
        ("title =", "name =", "lacks a title"),
        ("        lora: Any,\n", "", "does not take (settings, rollout, lora"),
        ("WeightSettings(Settings)", "WeightSettings", "not a subclass"),
        ("    settings_class = WeightSettings\n", "", "has no settings_class"),
        ("max_weight: float", "top_weight: float", "Did you mean top_weight?"),
        ("gt=0", "gt=1", "[objective]: max_weight is 1"),
    ],
)
def test_a_mistake_in_it_is_refused_before_any_work(train, run, server, code, old, new, message):
    edit(code, old, new)
    result = train()
    assert (result.status, message in result.err) == (2, True), result.err
    assert not server.requests
    assert not run.path.exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--train.objective rwr", "grpo, nft, art, sft, or your own class as file.py:Name"),
        ("--objective art", "with --train.objective"),
        ("--objective.max-weight", "needs a value"),
        ("--objective.max-weight 1", "applies only to an objective of your own"),
    ],
)
def test_a_wrong_flag_is_refused(train, flags, message):
    result = train(*flags.split())
    assert (result.status, message in result.err) == (2, True), result.err


def test_a_loss_of_the_wrong_shape_is_refused_and_can_be_corrected(train, code):
    edit(code, "weights * loss", "weights[:, None] * loss")
    result = train(*SMALL)
    assert (result.status, "has the shape [2, 2]" in result.err) == (2, True)
    edit(code, "weights[:, None] * loss", "weights * loss")
    assert train(*SMALL).status == 0


def test_a_dry_run_rehearses_it(train, code):
    result = train(*SMALL, "--data.level", "L1", "--dry-run", "--json")
    assert result.json["rehearsal"]["pflop"]["updates"] > 0


@pytest.mark.slow
def test_two_processes_make_the_same_update(train, recipe, run, code, tmp_path):
    flags = [*SMALL, "--objective.max-weight", 0.5, "--train.updates-per-step", 1]
    assert train(*flags).status == 0
    two = Run(tmp_path / "two")
    finish(start_ranks(2, tmp_path, "train", recipe, "--out", two.path, *flags))
    torch.testing.assert_close(two.adapter(), run.adapter(), atol=1e-3, rtol=0)
