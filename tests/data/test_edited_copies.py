"""The leak guard on first frames that were cropped, mirrored, letterboxed or recoloured."""

from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import platformdirs
import pytest
from PIL import Image, ImageDraw, ImageEnhance, ImageOps

from labinstruct import load_tasks
from labinstruct.data.leaks import Split, find_leaks
from labinstruct.video.features import Features, features_of
from tests.support.data import edited, scene, write_tasks


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda name: tmp_path / "cache")
    return tmp_path / "cache"


@pytest.fixture
def guard(tmp_path):
    folders = (tmp_path / str(number) for number in count())

    def split(name, pictures):
        tasks = load_tasks(write_tasks(next(folders), name, ["L1"] * len(pictures)))
        for task, picture in zip(tasks, pictures, strict=True):
            picture.save(task.first_frame)
        return Split(tasks)

    return lambda ours, theirs: find_leaks(split("a", ours), {"test": split("b", theirs)})


def refused(leaks):
    return [pair.partition(":")[0] for pair in leaks.pairs]


def with_beaker(picture, left):
    ImageDraw.Draw(picture).rectangle((left, 80, left + 14, 100), "white")
    return picture


def with_logo_and_caption(picture):
    pen, style = ImageDraw.Draw(picture), {"stroke_width": 1, "stroke_fill": "black"}
    pen.text((8, 6), "LAB TV", "white", font_size=26, **style)
    pen.text((30, 150), "Pour the solution into the flask", "white", font_size=18, **style)
    return picture


@pytest.mark.parametrize(
    "edit",
    [
        lambda picture: ImageOps.crop(picture, (48, 27)),
        lambda picture: ImageOps.crop(picture, (48, 0, 0, 10)).resize((1280, 720)),
        ImageOps.mirror,
        lambda picture: ImageOps.pad(picture, (360, 640), color="white"),
        lambda picture: picture.convert("L"),
        lambda picture: ImageEnhance.Brightness(picture).enhance(0.6),
        edited,
    ],
)
def test_an_edited_copy_is_found_on_either_side(guard, edit):
    copies, originals = [scene(0), edit(scene(2))], [scene(1), scene(3), scene(2)]
    assert refused(guard(copies, originals)) == ["a2_L1 and test's b3_L1"]
    assert refused(guard(originals, copies)) == ["a3_L1 and test's b2_L1"]


def test_of_a_fixed_cameras_frames_only_the_copied_one_is_refused(guard):
    held_out = [with_beaker(scene(1), left) for left in range(60, 240, 20)]
    leaks = guard([edited(with_beaker(scene(1), 270)), *map(edited, held_out[:8])], held_out)
    assert refused(leaks) == [f"a{n + 1}_L1 and test's b{n}_L1" for n in range(1, 9)]


def test_a_shared_logo_and_caption_are_no_match(guard):
    pictures = [with_logo_and_caption(scene(seed)) for seed in range(6)]
    leaks = guard(pictures[:3], pictures[3:])
    assert leaks.pairs == []


def test_a_shared_logo_on_two_plain_benches_is_not_refused(guard):
    plain = [ImageEnhance.Contrast(scene(seed)).enhance(0.15) for seed in range(6)]
    pictures = [with_logo_and_caption(picture) for picture in plain]
    assert guard(pictures[:3], pictures[3:]).pairs == []


def test_a_new_object_on_a_plain_bench_is_not_taken_for_part_of_a_letterbox(guard):
    bench, dish = Image.new("RGB", (400, 400), "steelblue"), Image.new("L", (260, 260))
    ImageDraw.Draw(dish).ellipse((0, 0, 260, 260), 255)
    bench.paste(scene(1, dish.size), (70, 70), dish)
    later = bench.copy()
    ImageDraw.Draw(later).rectangle((180, 30, 220, 60), "white")
    leaks = guard([ImageOps.mirror(later)], [bench])
    assert leaks.pairs == []


def test_a_small_detail_of_a_held_out_picture_is_not_refused(guard):
    whole = Image.new("RGB", (640, 360))
    for seed, corner in enumerate([(0, 0), (320, 0), (0, 180), (320, 180)]):
        whole.paste(scene(seed), corner)
    leaks = guard([ImageOps.crop(whole, (140, 80))], [whole])
    assert leaks.pairs == []


def test_pictures_without_features_match_nothing(guard):
    line = Image.new("RGB", (200, 200))
    ImageDraw.Draw(line).line((0, 100, 200, 100), "white")
    blank = [Image.new("RGB", (320, 180), "grey"), line, scene(4, (4000, 96))]
    assert guard(blank, [scene(1)]).pairs == guard([scene(1)], blank[:1]).pairs == []


def test_a_mirror_only_reorders_the_features():
    picture = scene(1, (176, 176))
    expected, found = Features.of(ImageOps.mirror(picture)), Features.of(picture).mirrored()
    distances = np.linalg.norm(found.positions[:, None] - expected.positions, axis=2)
    same_place = distances.min(1) < 0.002
    twins = expected.descriptors[distances.argmin(1)].astype(float)
    assert same_place.mean() > 0.7
    assert np.median(np.linalg.norm(found.descriptors - twins, axis=1)[same_place]) < 100


def test_features_are_computed_once_unless_the_cache_is_damaged(guard, cache, monkeypatch):
    pictures = [edited(scene(1))], [scene(1)]
    first = guard(*pictures)
    with monkeypatch.context() as patch:
        patch.delattr(Features, "of")
        assert guard(*pictures) == first
    for file in cache.glob("*/*"):
        file.write_bytes(bytes(file.stat().st_size))
    assert guard(*pictures).pairs == first.pairs != []


def test_ranks_that_fill_one_cache_at_once_get_each_photos_own_features(tmp_path, cache):
    photos = [tmp_path / f"{seed}.png" for seed in range(6)]
    for seed, photo in enumerate(photos):
        scene(seed).save(photo)
    expected = [Features.of(scene(seed)).to_bytes() for seed in range(6)]
    with ThreadPoolExecutor(8) as ranks:
        for found in ranks.map(features_of, [photos] * 8):
            assert [features.to_bytes() for features in found] == expected
    assert len(list(cache.glob("*/*"))) == len(expected)


def test_the_guard_works_without_a_cache(guard, cache):
    cache.write_text("not a folder")
    assert len(guard([edited(scene(1))], [scene(1)]).pairs) == 1


def test_frames_as_small_as_the_simulated_labs_get_no_features(guard, cache):
    leaks = guard([ImageOps.mirror(scene(1, (32, 16)))], [scene(1, (32, 16))])
    assert (leaks.pairs, cache.exists()) == ([], False)
