"""A model gets its instruction and its photo whole, or the command is refused."""

import json
import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from labinstruct import InputError, load_tasks
from labinstruct.caveats import texts
from labinstruct.models.registry import Model
from labinstruct.models.settings import GenerationSettings
from labinstruct.models.sizes import in_shape_of, kept_share
from labinstruct.models.whole_inputs import require_whole
from tests.support.data import edit_json, write_json
from tests.support.real_size import write_configuration

LONG = "fill the red beaker " * 5


@pytest.fixture
def generate(cli, tiny_wan, data, tmp_path):
    places = ["--model", tiny_wan(), "--data", data, "--out", tmp_path / "videos"]
    return lambda *flags: cli("generate", *places, *flags)


def instruct(spec, text):
    edit_json(spec, lambda document: document.update(prompt_for_gen=text))


def size_of(video):
    meta = json.loads((video / "meta.json").read_bytes())
    return meta["width"], meta["height"]


def test_an_instruction_that_would_be_cut_is_refused(
    cli, generate, tiny_wan, data, server, tmp_path
):
    instruct(data / "specs/t2_L2_spec.json", LONG)
    evaluate = ["eval", "--model", tiny_wan(), "--data", data, "--out", tmp_path / "videos"]
    evaluate += ["--judge.model", "vlm", "--judge.base-url", server.url, "--text-tokens", 10]
    for result in (generate("--text-tokens", 10), cli(*evaluate), cli(*evaluate, "--dry-run")):
        assert result.status == 2
        assert all(part in result.err for part in ("10 tokens", "20: t2_L2", "--text-tokens"))
    assert not (tmp_path / "videos").exists()
    assert generate("--text-tokens", 20).status == 0


@pytest.mark.parametrize(("split", "table"), [("train", "rollout"), ("test", "eval")])
def test_so_is_a_run_with_one(train, recipe, run, split, table):
    instruct(min(recipe.parent.glob(f"{split}/specs/*")), LONG)
    result = train()
    assert (result.status, f"{table}.text_tokens" in result.err) == (2, True)
    assert not run.path.exists()


@pytest.mark.parametrize(
    ("name", "fits", "too_long"),
    [
        ("5b", "&amp; " * 8, "red " * 9),  # Wan reads "&amp;" as "&"
        ("ltx", "red " * 128, "red " * 129),
        ("cosmos", "red " * 600, None),
    ],
    ids=lambda value: str(value)[:6],
)
def test_tokens_are_counted_as_the_family_counts_them(tiny, name, fits, too_long):
    model = tiny.model(name)
    require_whole(model, [replace(tiny.task, instruction=fits)], model.defaults)
    if too_long:
        with pytest.raises(InputError, match="The text encoder reads"):
            require_whole(model, [replace(tiny.task, instruction=too_long)], model.defaults)


def test_settings_that_the_pipeline_would_cut_or_ignore_are_refused(generate):
    results = {
        "the negative prompt has 20": generate("--guidance", 3, "--negative-prompt", LONG),
        "--guidance is 0.5": generate("--guidance", 0.5),
    }
    for message, result in results.items():
        assert (result.status, message in result.err) == (2, True), result.err


def test_lingbot_takes_only_json_captions(tmp_path, data):
    write_json(tmp_path / "m/model_index.json", {})
    config = {"_class_name": "LingBotVideoTransformer3DModel"}
    write_json(tmp_path / "m/transformer/config.json", config)
    model, task = Model.find(str(tmp_path / "m")), load_tasks(data)[0]
    require_whole(model, [replace(task, instruction='{"action": "pour"}')], model.defaults)
    for text in ("Pour.", "{pour}", '"Pour."'):
        with pytest.raises(InputError, match=r"JSON captions.*t1_L1"):
            require_whole(model, [replace(task, instruction=text)], model.defaults)


@given(
    photo=st.tuples(st.integers(300, 1200), st.integers(300, 1200)),
    size=st.sampled_from([(448, 256), (832, 480), (1280, 704)]),
    multiple=st.sampled_from([16, 32]),
)
def test_a_size_is_an_area_in_the_photos_shape(photo, size, multiple):
    video = in_shape_of(photo, size, multiple, kept=0.95)
    assert [side % multiple for side in video] == [0, 0]
    assert math.prod(video) <= math.prod(size) < math.prod(side + multiple for side in video)
    assert kept_share(photo, video) >= min(0.95, 1 - multiple / min(video))


@pytest.mark.parametrize(
    ("photo", "orientation", "chosen", "by_default"),
    [
        ((1920, 1080), 1, (448, 256), (1280, 704)),
        ((1080, 1920), 1, (256, 448), (704, 1280)),
        ((1920, 1080), 6, (256, 448), (704, 1280)),
        ((900, 900), 1, (320, 320), (928, 928)),
    ],
)
def test_the_video_takes_the_upright_photos_shape(
    tmp_path, data, photo, orientation, chosen, by_default
):
    model = Model.find(str(write_configuration(tmp_path / "5b", "wan2.2-ti2v-5b")))
    task, exif = load_tasks(data)[0], Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.new("RGB", photo).save(task.first_frame, exif=exif)
    for size, keys in ((chosen, {"width": 448, "height": 256}), (by_default, {})):
        params = model.params(task, model.complete(GenerationSettings(guidance=1, **keys)))
        assert (params.width, params.height) == size


def test_a_folder_that_was_begun_with_cut_inputs_goes_on_so_and_is_marked(generate, data, tmp_path):
    def as_released(meta):
        del meta["cuts_inputs"]
        meta["format"] = 2

    Image.new("RGB", (90, 160)).save(data / "first_frames/t2_L2.jpg")
    generate("--out", tmp_path / "new")
    assert size_of(tmp_path / "new/t2_L2") == (16, 32)

    generate("--level", "L1")
    edit_json(tmp_path / "videos/t1_L1/meta.json", as_released)
    instruct(data / "specs/t3_L2_spec.json", LONG)
    result = generate()
    assert (result.status, size_of(tmp_path / "videos/t2_L2")) == (0, (32, 32))
    assert "Photos were cropped" in result.err and "did not see the end" in result.err


def test_departures_from_the_defaults_are_labels(tmp_path, data):
    model = Model.find(str(write_configuration(tmp_path / "5b", "wan2.2-ti2v-5b")))

    def labels(**keys):
        settings = model.complete(GenerationSettings(guidance=1, **keys))
        return texts(model.caveats(load_tasks(data), settings))

    assert labels(steps=4, frames=49) == ["49 frames", "4 steps", "guidance 1"]
    assert labels(width=704, height=1280)[0] == "704 x 1280"
    assert labels(width=832, height=448)[0] == "832 x 448 (unsupported size)"
