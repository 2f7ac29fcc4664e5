from pathlib import Path

import pytest

from labinstruct.train.recipe_file import load_recipe, save_recipe

ROOT = Path(__file__).parents[2]
FOR_A_NODE = sorted(file for file in ROOT.glob("recipes/*.toml") if file.stem != "one-gpu")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("group_size", "grup_size", "Did you mean rollout.group_size?"),
        ("rounds = 1", "group_size = 4", "Did you mean rollout.group_size?"),
        ("[train]", "[trian]", "Did you mean train?"),
        ("learning_rate", "learn_rate", "Did you mean train.learning_rate?"),
        ("group_size = 4", "group_size = 1", "rollout.group_size is 1"),
        ("group_size = 4", "group_size = 4\nGroup-Size = 8", "given twice"),
        ("rank = 4", "rank = 'four'", "lora.rank is 'four'"),
        ("rank = 4", "rank = true", "lora.rank"),
        ("1e-2", "nan", "train.learning_rate"),
        ("1e-2", "0,01", "not valid TOML"),
        ('test = "test"', "", "data.test is missing"),
        ('dev = "dev"', 'dev = "nowhere"', "nowhere is not a data folder"),
        ("batch_size = 2", "window_start = 3", "rollout.steps is 4"),
        ("batch_size = 2", "frames = 8", "use 5 or 9"),
        ("batch_size = 2", "height = 40", "multiple of 16"),
        ("[model]", "format = 2\n[model]", "Upgrade labinstruct"),
    ],
)
def test_a_mistake_is_refused_before_any_work(train, recipe, run, server, old, new, message):
    recipe.write_text(recipe.read_text().replace(old, new))
    result = train()
    assert result.status == 2
    assert message in result.err
    assert not server.requests
    assert not run.path.exists()


def test_flags_are_checked_like_the_file(train):
    assert "rollout.group_size is 1" in train("--rollout.group-size", 1).err
    misspelt = train("--train.ronuds", 1)
    assert misspelt.status == 2
    assert "--train.rounds" in misspelt.err


def test_a_recipe_as_people_type_it(recipe):
    clean = load_recipe(recipe, {})
    typed = (
        recipe.read_text().replace("[rollout]", "[ Rollout ]").replace("group_size", "Group-Size")
    )
    recipe.write_text(typed.replace('"dev"', '" dev "'), encoding="utf-8-sig", newline="\r\n")
    assert load_recipe(recipe, {}) == clean


def test_flags_replace_the_file_and_their_paths_start_here(recipe, tmp_path, monkeypatch):
    recipe.write_text(recipe.read_text().replace("batch_size = 2", "frames = 13"))
    monkeypatch.chdir(tmp_path / "dev")
    flags = {"data.train": "mine", "rollout.frames.L2": "17", "rollout.group_size": "6"}
    loaded = load_recipe(recipe, flags)
    assert (loaded.data.train, loaded.data.test) == (f"{tmp_path}/dev/mine", f"{tmp_path}/test")
    assert (loaded.rollout.frames.L1, loaded.rollout.frames.L2) == (13, 17)
    assert loaded.rollout.group_size == 6
    save_recipe(tmp_path / "a" / "saved.toml", loaded)
    assert load_recipe(tmp_path / "a" / "saved.toml", {}) == loaded


def test_the_shipped_recipes_load():
    loaded = [load_recipe(path, {}) for path in (ROOT / "recipes").glob("*.toml")]
    assert loaded
    assert all(recipe.grpo.ratio_tolerance < recipe.grpo.clip for recipe in loaded)


@pytest.mark.parametrize("file", FOR_A_NODE, ids=lambda file: file.stem)
def test_a_shipped_recipe_evaluates_rounds_like_rollouts_and_the_result_like_the_paper(file):
    recipe = load_recipe(file, {})
    final = recipe.final_eval
    for key in ("height", "width", "steps"):
        assert getattr(recipe.eval, key) == getattr(recipe.rollout, key)
    assert (final.height, final.width) == (None, None)
    assert final.steps == (recipe.rollout.steps if recipe.model.frozen_lora else None)
    assert (recipe.eval.test_every, recipe.eval.limit) == (1, None)
    assert final.limit is None
    if recipe.model.frozen_lora:
        samplings = {(t.guidance, t.shift, t.solver) for t in (recipe.rollout, recipe.eval, final)}
        assert [solver for _, _, solver in samplings] == ["euler"]


def test_a_shipped_recipe_is_found_by_name_and_its_printed_copy_is_the_same(
    cli, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    shipped = load_recipe(Path("First-Run"), {})
    assert (shipped.data.train, shipped.data.test) == (f"{tmp_path}/lab/train", f"{tmp_path}/data")
    Path("mine.toml").write_text(cli("train", "first-run", "--print-recipe").out)
    assert load_recipe(Path("mine.toml"), {}) == shipped
    assert "wan2.2-i2v-a14b-4step" in cli("train", "wan2.2-4step", "--out", "run").err


@pytest.mark.parametrize(
    ("flags", "kind", "is_served"),
    [
        ({}, "hosted", True),
        ({"judge.base_url": "http://127.0.0.1/v1"}, "hosted", False),
        ({"judge.base_url": ""}, "local", False),
        ({"judge.serve": ""}, "local", False),
    ],
)
def test_a_flag_says_where_a_shipped_recipes_judge_runs(flags, kind, is_served):
    judge = load_recipe(Path("first-run"), flags).judge
    assert (judge.kind, judge.is_served) == (kind, is_served)


def test_the_files_in_a_servers_command_are_relative_to_the_recipe(recipe):
    (recipe.parent / "judge.gguf").touch()
    command = 'serve = ["server", "test", "-m", "judge.gguf", "-c", 8192, "--port={port}"]'
    recipe.write_text(recipe.read_text().replace("retries = 0", command))
    words = ("server", "test", "-m", f"{recipe.parent}/judge.gguf", "-c", "8192", "--port={port}")
    assert load_recipe(recipe, {}).judge.serve == words


@pytest.mark.parametrize("heading", ["[final_eval]", "[ Final-Eval ]"])
def test_the_final_evaluation_needs_only_its_heading(recipe, tmp_path, heading):
    assert load_recipe(recipe, {}).final_eval is None
    asked = load_recipe(recipe, {"final_eval": {}})
    recipe.write_text(f"{recipe.read_text()}\n{heading}\n")
    save_recipe(tmp_path / "saved.toml", load_recipe(recipe, {}))
    assert asked.final_eval is not None
    assert load_recipe(tmp_path / "saved.toml", {}) == asked


def test_a_choice_may_be_typed_in_any_letter_case(recipe):
    typed = load_recipe(recipe, {"train.objective": " NFT", "model.attention_backend": "Native"})
    assert (typed.train.objective, typed.model.attention_backend) == ("nft", "native")
