"""The leak guard's misses and false alarms on first frames, and its time for 10,000 tasks.

python benchmarks/leak_guard.py errors PHOTOS [VIDEOS]
python benchmarks/leak_guard.py simulated
python benchmarks/leak_guard.py time PHOTOS

PHOTOS is a folder of different JPEG photos, and VIDEOS one of videos. docs/measurements.md names
those on which the thresholds were set, and those on which they were measured.
"""

import io
import os
import random
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import islice, pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import av
from inputs import write_json, write_tasks
from PIL import Image, ImageDraw, ImageEnhance, ImageOps

from labinstruct import load_tasks
from labinstruct.data.leaks import Split, find_leaks
from labinstruct.sim import world
from labinstruct.sim.data import scenarios
from labinstruct.sim.labs import EASY, LABS, Lab
from labinstruct.video.edited_copies import FeatureIndex
from labinstruct.video.features import WORKING_SIDE, Features, features_of
from labinstruct.video.likeness import MIN_DETAILED_SIDE, Gallery, Thumbnail, is_near_copy
from labinstruct.video.pictures import read_photo

SEEDS = 25
TRAINING_TASKS, DEV_TASKS, TEST_TASKS = 10_000, 64, 204
# With so few views, most training pictures align with some held-out ones, which is the slow case.
VIEWS = 100
# The guard reads and compares a repeated picture anew, so this only shortens the preparation.
DIFFERENT_PICTURES = 1000
draw = random.Random(0)

Edit = Callable[[Image.Image], Image.Image]


def jpeg(picture: Image.Image, quality: int = 75) -> io.BytesIO:
    picture.save(file := io.BytesIO(), "JPEG", quality=quality)
    return file


def scaled(picture: Image.Image, across: float, down: float) -> Image.Image:
    return picture.resize((int(picture.width * across), int(picture.height * down)))


def cropped(picture: Image.Image, shares: Sequence[float] = ()) -> Image.Image:
    shares = shares or [draw.uniform(0, 0.15) for _ in range(4)]
    borders = (int(share * side) for share, side in zip(shares, picture.size * 2, strict=True))
    return ImageOps.crop(picture, tuple(borders))


def letterboxed(picture: Image.Image) -> Image.Image:
    size = draw.choice([(640, 360), (512, 512), (360, 640)])
    return ImageOps.pad(picture, size, color=draw.choice(["black", "white", "grey"]))


def with_other_hue(picture: Image.Image, degrees: float) -> Image.Image:
    hue, *rest = picture.convert("HSV").split()
    turned = hue.point(lambda value: round(value + degrees / 360 * 256) % 256)
    return Image.merge("HSV", [turned, *rest]).convert("RGB")


def recoloured(picture: Image.Image) -> Image.Image:
    """One change of brightness, contrast, saturation, gamma, white balance or hue, or to grey."""
    factor, gamma = draw.choice([0.7, 1.3]), draw.choice([0.7, 1.4])
    balance = draw.choice([(1.15, 1, 0.85), (0.85, 1, 1.15)])
    changes: list[Edit] = [
        lambda p: ImageEnhance.Brightness(p).enhance(factor),
        lambda p: ImageEnhance.Contrast(p).enhance(factor),
        lambda p: ImageEnhance.Color(p).enhance(factor**2),
        lambda p: p.point(lambda value: 255 * (value / 255) ** gamma),
        lambda p: p.point([min(255, round(v * gain)) for gain in balance for v in range(256)]),
        lambda p: with_other_hue(p, draw.choice([-30, 30])),
        lambda p: p.convert("L").convert("RGB"),
    ]
    return draw.choice(changes)(picture)


def with_logo_and_caption(picture: Image.Image) -> Image.Image:
    picture = picture.copy()
    pen, (width, height) = ImageDraw.Draw(picture), picture.size
    style = {"fill": "white", "stroke_width": 2, "stroke_fill": "black"}
    pen.text((width * 0.03, height * 0.03), "LAB TV", font_size=width / 12, **style)
    caption = "Pour the solution into the flask"
    pen.text((width / 2, height * 0.95), caption, anchor="ms", font_size=width / 18, **style)
    return picture


def with_object(picture: Image.Image, other: Image.Image, share: float) -> Image.Image:
    """Put a small version of another photo on `share` of the area, where no crop removes it."""
    picture, side = picture.copy(), share**0.5
    size = [round(side * length) for length in picture.size]
    corner = [round(draw.uniform(0.15, 0.85 - side) * length) for length in picture.size]
    picture.paste(other.resize(size), corner)
    return picture


RESAVED: dict[str, Edit] = {
    "JPEG 30": lambda p: Image.open(jpeg(p, 30)),
    "half the size": lambda p: scaled(p, 0.5, 0.5),
    "stretched": lambda p: scaled(p, 1.5, 1),
}
EDITED: dict[str, Edit] = {
    "cropped by 0 to 15 % a side": cropped,
    "cropped by 15 % on every side": lambda p: cropped(p, [0.15] * 4),
    "mirrored": ImageOps.mirror,
    "letterboxed": letterboxed,
    "recoloured": recoloured,
    "all four": lambda p: letterboxed(ImageOps.mirror(recoloured(cropped(p)))),
}


class Picture:
    """A picture as the guard reads it from a JPEG file."""

    def __init__(self, picture: Image.Image) -> None:
        file = jpeg(picture)
        self.thumbnail = Thumbnail.of(read_photo(file, MIN_DETAILED_SIDE))
        self.features = Features.of(read_photo(file, WORKING_SIDE))


class Guard:
    def __init__(self, held_out: Sequence[Picture]) -> None:
        self.gallery = Gallery([picture.thumbnail for picture in held_out])
        self.index = FeatureIndex([picture.features for picture in held_out])

    def verdict(self, picture: Picture, original: int | None = None) -> str:
        copies, similar = self.gallery.find(picture.thumbnail)
        originals, views = self.index.find(picture.features)
        if (copies or originals) and original not in (None, *copies, *originals):
            return "refused as a copy of the wrong picture"
        if copies:
            return "refused as a near copy"
        if originals:
            return "refused as an edited copy"
        return "passed as much the same view" if similar or views else "passed"


def report(case: str, verdicts: Iterable[str]) -> None:
    counts = Counter(verdicts)
    listed = ", ".join(f"{count} {verdict}" for verdict, count in sorted(counts.items()))
    print(f"{case}: of {counts.total()}, {listed}", flush=True)


def each_second(video: Path) -> list[Image.Image]:
    with av.open(str(video)) as container:
        rate = round(container.streams.video[0].guessed_rate)
        return [frame.to_image() for frame in islice(container.decode(video=0), 0, 60 * rate, rate)]


def errors(photos: list[Image.Image], videos: list[Path]) -> None:
    """Some photos are held out, and each picture is searched among all of those."""
    draw.shuffle(photos)
    count = min(TEST_TASKS, len(photos) // 2)
    originals, others = photos[:count], photos[count:]
    guard = Guard([Picture(photo) for photo in originals])
    for name, edit in (RESAVED | EDITED).items():
        report(name, (guard.verdict(Picture(edit(p)), n) for n, p in enumerate(originals)))
    report("other photos", (guard.verdict(Picture(photo)) for photo in others))
    changed = (with_object(photo, draw.choice(others), 0.01) for photo in originals)
    edited = (Picture(ImageOps.mirror(cropped(photo))) for photo in changed)
    report("a new object on 1 % of the area, cropped and mirrored", map(guard.verdict, edited))

    guard = Guard([Picture(with_logo_and_caption(photo)) for photo in originals])
    marked = (Picture(with_logo_and_caption(photo)) for photo in others[:count])
    report("other photos with the same logo and caption", map(guard.verdict, marked))

    for video in videos:
        frames = each_second(video)
        pictures = [Picture(frame) for frame in frames]
        apart = (Guard([first]).verdict(second) for first, second in pairwise(pictures))
        report(f"{video.name}, 1 s apart", apart)
        copies = (Picture(ImageOps.mirror(cropped(frame))) for frame in frames)
        report(
            f"{video.name}, cropped and mirrored",
            map(Guard(pictures).verdict, copies, range(len(frames))),
        )


def simulated() -> None:
    """These frames are too small for local features, so only their thumbnails are compared."""

    def benches(seed: int, count: int, lab: Lab = EASY) -> list[Image.Image]:
        chosen = islice(scenarios(seed, lab), count)
        return [Image.fromarray(world.render(scenario.bench, [])[0]) for scenario in chosen]

    for name, edit in {"JPEG 75": lambda p: p, **RESAVED}.items():
        pairs = [(bench, Image.open(jpeg(edit(bench)))) for bench in benches(0, TEST_TASKS)]
        found = sum(is_near_copy(*map(Thumbnail.of, pair)) for pair in pairs)
        print(f"{name}: {found} of {len(pairs)} refused")
    for lab in LABS.values():
        refused = 0
        for seed in range(SEEDS):
            pictures = list(map(Thumbnail.of, benches(seed, 780, lab)))
            training = Gallery(pictures[268:])
            refused += sum(len(training.find(picture)[0]) for picture in pictures[:268])
        print(f"the {lab.name} lab's splits: {refused} of {SEEDS * 512 * 268:,} pairs refused")


def write_pictured_tasks(root: Path, photos: list[Image.Image]) -> None:
    """Each first frame is a part of a photo with an object on it, so many show the same view."""
    words = [f"word{n}" for n in range(300)]
    objects = [photo.resize((64, 64)) for photo in photos]
    (root / "first_frames").mkdir()
    tasks = write_tasks(root, TEST_TASKS + DEV_TASKS + TRAINING_TASKS)
    for number, task in enumerate(tasks):
        spec = {"prompt_for_gen": " ".join(draw.choices(words, k=120))}
        write_json(root / "specs" / f"{task.id}_spec.json", spec)
        if number >= TEST_TASKS + DEV_TASKS + DIFFERENT_PICTURES:
            task.first_frame.hardlink_to(tasks[number - DIFFERENT_PICTURES].first_frame)
            continue
        view = cropped(draw.choice(photos)).resize((832, 480), Image.Resampling.NEAREST)
        with_object(view, draw.choice(objects), 0.04).save(task.first_frame)


def timing(photos: list[Image.Image]) -> None:
    with TemporaryDirectory() as folder:
        root = Path(folder)
        os.environ["XDG_CACHE_HOME"] = str(root / "cache")
        write_pictured_tasks(root, photos)
        tasks = load_tasks(root)
        test, dev = tasks[:TEST_TASKS], tasks[TEST_TASKS:-TRAINING_TASKS]
        different = [task.first_frame for task in tasks[: len(test + dev) + DIFFERENT_PICTURES]]

        started = time.process_time()
        features_of(different)
        seconds = (time.process_time() - started) / len(different)
        size = sum(file.stat().st_size for file in root.glob("cache/*/*/*")) / len(different)
        print(f"features of a new picture: {seconds * 1000:.0f} ms of CPU time, {size:,.0f} bytes")

        started = time.process_time()
        held_out = {"dev": Split(dev, root), "test": Split(test, root)}
        leaks = find_leaks(Split(tasks[-TRAINING_TASKS:], root), held_out)
        print(f"the guard, with cached features: {time.process_time() - started:.0f} s of CPU time")
        print(f"{len(leaks.pairs)} pairs refused")


def photos_in(folder: str) -> list[Path]:
    return sorted(p for p in Path(folder).rglob("*") if p.suffix.lower() in (".jpg", ".jpeg"))


if __name__ == "__main__":
    part, *folders = sys.argv[1:]
    if part == "simulated":
        simulated()
    elif part == "time":
        timing([read_photo(path) for path in photos_in(folders[0])[:VIEWS]])
    else:
        videos = [video for folder in folders[1:] for video in sorted(Path(folder).iterdir())]
        errors([read_photo(path) for path in photos_in(folders[0])], videos)
