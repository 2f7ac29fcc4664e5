"""The shipped recipes, rehearsed on their models' real architectures."""

import pytest

from benchmarks.rehearsed_recipes import (
    ALL_MODELS,
    MODELS,
    ONE_GPU,
    RECIPES,
    one_gpu_note,
    recipe_note,
    rehearse,
    table_row,
)
from labinstruct.train.recipe_file import load_recipe
from tests.support.marks import slow_unless

pytestmark = pytest.mark.thorough

MANUAL = RECIPES.parent / "docs" / "gpus.md"


@pytest.mark.parametrize("name", slow_unless(["wan2.2-i2v-a14b"], MODELS))
def test_a_recipe_fits_80_gb_with_a_tenth_to_spare_and_says_what_it_takes(name, tmp_path):
    cost = rehearse(name, tmp_path)
    assert cost.peak_gb <= 72
    if name == "wan2.2-i2v-a14b":
        assert cost.wall_hours < 7 * 24
        per_rollout = (cost.flops["rollouts"] + cost.flops["updates"]) / 38_400
        assert per_rollout < 7.5e15
    if name == "first-run":
        assert cost.wall_hours < 8
    # `python -m benchmarks.rehearsed_recipes` prints these lines.
    assert recipe_note(cost) in (RECIPES / f"{name}.toml").read_text()
    assert table_row(name, cost) in MANUAL.read_text()


@pytest.mark.slow
def test_the_recipe_for_one_gpu_fits_22_gb_and_says_what_it_takes(tmp_path):
    cost = rehearse("one-gpu", tmp_path, ONE_GPU)
    assert cost.peak_gb <= 22
    assert one_gpu_note(cost) in (RECIPES / "one-gpu.toml").read_text()


def test_the_recipe_for_one_gpu_trains_on_guided_480p_and_leaves_the_card_to_the_model():
    recipe = load_recipe(RECIPES / "one-gpu.toml", {})
    rollout = recipe.rollout
    assert (recipe.data.level, rollout.height, rollout.width) == ("L1", 480, 832)
    assert rollout.guidance > 1
    assert rollout.steps >= 10
    assert not (recipe.judge.is_local or recipe.judge.is_served)
    assert (recipe.final_eval.area, recipe.final_eval.limit) == (rollout.area, None)


def test_a_recipe_that_cannot_be_rehearsed_says_so_and_saves_all_the_memory_that_it_can():
    [file] = [file for file in RECIPES.glob("*.toml") if file.stem not in ALL_MODELS]
    model = load_recipe(file, {}).model
    assert "unconfirmed" in file.read_text()
    assert (model.shard, model.offload, model.gradient_checkpointing) == (True, "encoders", True)


@pytest.mark.parametrize("file", sorted(RECIPES.glob("*.toml")), ids=lambda file: file.stem)
def test_a_recipe_caps_the_judges_reply_and_finds_the_data_where_the_manual_puts_it(file):
    recipe, root = load_recipe(file, {}), RECIPES.parent
    assert recipe.judge.max_completion_tokens == 4096
    folders = [recipe.data.train, recipe.data.dev, recipe.data.test]
    assert folders == [str(root / name) for name in ("lab/train", "lab/dev", "data")]
