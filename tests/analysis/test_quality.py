"""The judge-free measures of video quality."""

import numpy as np
import pytest
import torch
from transformers import Dinov2Config, Dinov2Model

from labinstruct.analysis.quality import dinov2
from labinstruct.analysis.quality.measures import measure
from labinstruct.video.clip import Clip
from tests.support.data import write_json
from tests.support.results import NAMES, write_benchmark, write_verdicts, zeros

STEP = 100 * 10 / 255
GREYS = {"still": [100] * 9, "fading": range(60, 150, 10), "flashing": [100, 110] * 4 + [100]}


def write_greys(file, greys, fps=8):
    file.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.array([np.full((64, 64, 3), grey) for grey in greys], np.uint8)
    file.write_bytes(Clip(pixels, fps).to_mp4())
    return file


def is_as_bright(frames):
    """An encoder with two directions: as bright as the first frame, or brighter."""
    return np.eye(2, dtype=np.float32)[(frames.mean((1, 2, 3)) > frames[0].mean() + 50) * 1]


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("still", [100, 0, 0]), ("fading", [50, 0, 2 * STEP]), ("flashing", [100, STEP, 0])],
)
def test_each_measure_sees_its_own_fault(tmp_path, kind, expected):
    quality = measure(write_greys(tmp_path / "video.mp4", GREYS[kind]), is_as_bright)
    found = [quality.consistency, quality.flicker, quality.motion]
    assert found == pytest.approx(expected, abs=0.5)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 56}
    folder = tmp_path_factory.mktemp("encoder")
    Dinov2Model(Dinov2Config(**sizes)).save_pretrained(folder)
    return folder


@pytest.fixture
def evaluation(tmp_path):
    """An evaluation of five tasks, whose videos are all of one kind."""

    def write(name, kind, misses=None):
        folder = tmp_path / name
        write_verdicts(folder / "verdicts", misses)
        write_json(
            folder / "scores.json",
            {"tasks": {task: {} for task in NAMES[:5]}, "unjudged": {}, "caveats": []},
        )
        for number, task in enumerate(NAMES[:5]):
            greys = [grey + number + len(name) for grey in GREYS[kind]]
            write_greys(folder / "videos" / task / "video.mp4", greys)
        return folder

    return write


@pytest.fixture
def quality(cli, encoder, tmp_path):
    flags = ["--data", write_benchmark(tmp_path / "data"), "--quality", "--json"]
    return lambda *words, encoder=encoder: cli(*words, *flags, "--quality-encoder", encoder)


def test_compare_gives_both_sides_and_the_paired_difference(quality, evaluation, monkeypatch):
    before, after = evaluation("before", "fading"), evaluation("after", "flashing")
    found = quality("compare", before, after).json["quality"]
    assert found["first"]["consistency"] < found["second"]["consistency"] == pytest.approx(100)
    for name, change in (("flicker", STEP), ("motion", -2 * STEP)):
        low, high = found["difference"]["intervals"][name]
        assert change - 1 < low <= found["difference"][name] <= high < change + 1

    monkeypatch.delattr(dinov2, "Dinov2")  # what is cached needs no encoder
    assert quality("score", "--verdicts", after).json["quality"].items() > found["second"].items()


def test_a_changed_video_is_measured_again(quality, evaluation):
    folder = evaluation("base", "still")
    assert quality("score", "--verdicts", folder).json["quality"]["flicker"] < 0.1
    write_greys(folder / "videos" / NAMES[0] / "video.mp4", GREYS["flashing"])
    flicker = quality("score", "--verdicts", folder).json["quality"]["flicker"]
    assert flicker == pytest.approx(STEP / 5, abs=0.15)


def test_the_interval_includes_the_spread_of_seeds(quality, evaluation):
    seeds = [evaluation("a", "still"), evaluation("b", "flashing", zeros(0))]
    found = quality("compare", evaluation("base", "still"), ",".join(map(str, seeds)))
    difference = found.json["quality"]["difference"]
    assert difference["flicker"] == pytest.approx(STEP / 2, abs=0.3)
    assert difference["intervals"]["flicker"][0] < 0


def test_equal_seeds_are_paired_as_for_the_scores(quality, evaluation):
    """Seed 2 flickers on both sides, so the sides are alike within each seed."""
    folders = {
        (side, seed): evaluation(f"{side}{seed}", kind, zeros(seed))
        for side in "ab"
        for seed, kind in ((1, "still"), (2, "flashing"))
    }

    def margin(seeds_of_b):
        for (side, seed), folder in folders.items():
            meta = {"format": 3, "seed": seeds_of_b[seed - 1] if side == "b" else seed}
            for video in (folder / "videos").iterdir():
                write_json(video / "meta.json", meta)
        rows = (f"{folders['a', 1]},{folders['a', 2]}", f"{folders['b', 2]},{folders['b', 1]}")
        low, high = quality("compare", *rows).json["quality"]["difference"]["intervals"]["flicker"]
        return (high - low) / 2

    assert margin([1, 2]) == pytest.approx(0, abs=0.01)
    assert margin([3, 4]) > STEP


def test_what_cannot_be_measured_is_named(quality, evaluation, tmp_path):
    folder = evaluation("base", "still")
    write_json(tmp_path / "clip" / "config.json", {"model_type": "clip"})
    assert "no DINOv2" in quality("score", "--verdicts", folder, encoder=tmp_path / "clip").err
    assert "has only verdicts" in quality("score", "--verdicts", folder / "verdicts").err
    video = write_greys(folder / "videos" / NAMES[0] / "video.mp4", [100, 100])
    assert "is too short" in quality("score", "--verdicts", folder).err
    video.unlink()
    assert f"{video} is missing" in quality("score", "--verdicts", folder).err
