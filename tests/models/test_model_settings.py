"""Finding an open model, its defaults and its limits. No weights are there to be loaded."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from diffusers import UniPCMultistepScheduler
from huggingface_hub import constants
from PIL import ExifTags, Image, ImageDraw

from labinstruct import InputError, load_tasks
from labinstruct.models.registry import Model
from labinstruct.models.settings import GenerationSettings
from labinstruct.train.recipe_file import load_recipe
from tests.support.data import edit_json
from tests.support.families import TinyModels

RECIPES = Path(__file__).parents[2] / "recipes"
FULL_RECIPES = [
    file
    for file in RECIPES.glob("*.toml")
    if not file.stem.endswith(("first-run", "lightx2v", "4step", "one-gpu", "night"))
]
COMMIT = "5" * 40
HUB = {
    "wan2.1": ("Wan-AI/Wan2.1-I2V-14B-480P-Diffusers", "2.1"),
    "wan2.2": ("Wan-AI/Wan2.2-I2V-A14B-Diffusers", "a14b"),
    "wan2.2-5b": ("Wan-AI/Wan2.2-TI2V-5B-Diffusers", "5b"),
    "ltx2.3": ("diffusers/LTX-2.3-Diffusers", "ltx"),
    "cosmos3-nano": ("nvidia/Cosmos3-Nano", "cosmos"),
    "cosmos3-super": ("nvidia/Cosmos3-Super", "cosmos"),
    "minimax-h3": ("MiniMaxAI/MiniMax-H3", "minimax"),
}


def snapshot(cache, name):
    return cache / f"models--{HUB[name][0].replace('/', '--')}" / "snapshots" / COMMIT


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    """The Hub's cache, with the configuration files of a tiny pipeline under each real id."""
    root, tiny = tmp_path_factory.mktemp("hub"), TinyModels(tmp_path_factory.mktemp("tiny"))
    for name, (_, kind) in HUB.items():
        ignore = shutil.ignore_patterns("*.safetensors", "*.toml")
        folder = shutil.copytree(tiny.folder(kind), snapshot(root, name), ignore=ignore)
        (folder.parents[1] / "refs").mkdir()
        (folder.parents[1] / "refs" / "main").write_text(COMMIT)
    return root


@pytest.fixture(autouse=True)
def offline_hub(cache, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def without_negative_prompt(file):
    """Only a vendor's prompt that must be downloaded is left out."""
    is_downloaded = file.stem.startswith(("wan", "cosmos"))
    tables = ("rollout", "eval", "final_eval") if is_downloaded else ()
    return load_recipe(file, {f"{table}.negative_prompt": "" for table in tables})


def default_params(name, task):
    model = Model.find(name)
    return model.params(task, model.defaults)


@pytest.mark.parametrize("name", HUB)
def test_a_short_name_a_hub_id_and_a_folder_find_the_same_model(cache, name):
    model = Model.find(name.upper())
    assert (model.name, model.revision) == (HUB[name][0], COMMIT)
    assert Model.find(model.name) == model
    assert Model.find(str(snapshot(cache, name))).spec == model.spec


def test_what_is_no_known_model_is_refused_with_the_names_that_are(cache, tmp_path):
    other = shutil.copytree(snapshot(cache, "wan2.2"), tmp_path / "other")
    edit_json(other / "transformer/config.json", lambda config: config.update(_class_name="Flux"))
    for name in ("ltx", str(other)):
        with pytest.raises(InputError, match=r"ltx2\.3, cosmos3-nano"):
            Model.find(name)


@pytest.mark.parametrize(
    ("name", "size", "frames", "fps_steps_guidance_shift"),
    [
        ("wan2.1", (832, 464), [65, 193], (16, 30, 5, 5)),
        ("wan2.2", (832, 464), [65, 193], (16, 30, 5, 5)),
        ("wan2.2-5b", (1280, 704), [97, 289], (24, 30, 5, 5)),
        ("ltx2.3", (832, 448), [97, 289], (24, 30, 3, None)),
        ("cosmos3-nano", (832, 480), [97, 289], (24, 35, 6, 10)),
        ("minimax-h3", (864, 480), [124, 294], (24, 29, 1, None)),
    ],
)
def test_the_defaults_are_the_papers(data, name, size, frames, fps_steps_guidance_shift):
    for task, count in zip(load_tasks(data)[:2], frames, strict=True):
        Image.new("RGB", (1920, 1080)).save(task.first_frame)
        params = default_params(name, task)
        assert (params.width, params.height, params.frames) == (*size, count)
        assert (params.fps, params.steps, params.guidance, params.shift) == fps_steps_guidance_shift


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("wan2.1", "--text-tokens 64", "--text-tokens is 64. This model takes only 512"),
        ("wan2.2", "--height 480", "Set both --height and --width"),
        ("wan2.2-5b", "--height 464 --width 832", "--height is 464. This model needs a multiple"),
        ("ltx2.3", "--frames 93", "8n + 1 frames, from 9 to 2001: use 89 or 97"),
        ("ltx2.3", "--steps 1", "needs at least 2"),
        ("ltx2.3", "--text-tokens 100", "a multiple of 128"),
        ("cosmos3-nano", "--frames 96", "use 93 or 97"),
        ("cosmos3-nano", "--text-tokens 64", "has no such setting"),
        ("minimax-h3", "--frames 107", "17n + 5 frames, from 124 to 345: use 124."),
        ("minimax-h3", "--frames 362", "use 345."),
        ("minimax-h3", "--guidance 5", "takes only 1"),
        ("minimax-h3", "--fps 16", "takes only 24"),
        ("minimax-h3", "--negative-prompt blur", "has no such setting"),
    ],
)
def test_an_illegal_setting_is_refused_before_the_weights_load(
    cli, data, tmp_path, name, flags, message
):
    places = ["--model", name, "--data", data, "--out", tmp_path / "out"]
    result = cli("generate", *places, *flags.split())
    assert (result.status, message in result.err) == (2, True), result.err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("size", [(1920, 1080), (600, 800), (97, 97), (3000, 200), (101, 9000)])
@pytest.mark.parametrize("name", ["wan2.2", "wan2.2-5b", "ltx2.3", "cosmos3-nano", "minimax-h3"])
def test_a_photo_of_any_shape_gets_a_legal_size_and_a_circle_stays_round(data, name, size):
    task, photo = load_tasks(data)[0], Image.new("L", size)
    ImageDraw.Draw(photo).circle((size[0] / 2, size[1] / 2), min(size) / 5, fill=255)
    photo.save(task.first_frame, "PNG")
    params = default_params(name, task)
    Model.find(name).complete(
        GenerationSettings(height=params.height, width=params.width, guidance=1)
    )

    circle = np.asarray(params.fit(task.photo()))[..., 0] > 127
    assert circle.shape == (params.height, params.width)
    assert circle.any(axis=0).sum() == pytest.approx(circle.any(axis=1).sum(), rel=0.04, abs=2)


def test_a_photo_is_turned_upright_before_its_size_is_chosen(data):
    task, photo, exif = load_tasks(data)[0], Image.new("RGB", (160, 90)), Image.Exif()
    photo.paste("white", (0, 0, 80, 90))
    exif[ExifTags.Base.Orientation] = 6  # its left is the top
    photo.save(task.first_frame, exif=exif)
    pixels = np.asarray(default_params("cosmos3-nano", task).fit(task.photo()))
    assert pixels.shape == (832, 480, 3)
    assert pixels[:380].min() > 240 and pixels[-380:].max() < 15


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_what_is_transparent_becomes_white(data, mode):
    task, photo = load_tasks(data)[0], Image.new("RGBA", (2, 1), (9, 9, 9, 0))
    photo.putpixel((1, 0), (0, 0, 0, 255))
    photo.convert(mode).save(task.first_frame, "PNG")
    assert np.asarray(task.photo()).tolist() == [[[255] * 3, [0] * 3]]


@pytest.mark.parametrize("name", HUB)
def test_each_model_has_a_recipe_with_legal_settings(name):
    recipes = [without_negative_prompt(file) for file in FULL_RECIPES]
    [recipe] = [recipe for recipe in recipes if recipe.model.path == HUB[name][0]]
    model = Model.find(recipe.model.path)
    assert model.complete(recipe.rollout, "rollout.").frames == model.defaults.frames
    assert model.complete(recipe.eval, "eval.").frames == model.defaults.frames
    final, defaults = model.complete(recipe.final_eval).of_videos(), model.defaults.of_videos()
    assert {"negative_prompt": ""} | final == {"negative_prompt": ""} | defaults


def test_the_window_of_the_a14b_recipe_reaches_both_experts():
    recipe = without_negative_prompt(RECIPES / "wan2.2-i2v-a14b.toml")
    rollout = Model.find("wan2.2").complete(recipe.rollout)
    scheduler = UniPCMultistepScheduler(use_flow_sigmas=True, flow_shift=rollout.shift)
    scheduler.set_timesteps(rollout.steps)
    assert {bool(scheduler.timesteps[step] < 900) for step in rollout.window} == {False, True}
