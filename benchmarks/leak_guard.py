"""The leak guard's misses and false alarms on first frames, and how its time grows.

python benchmarks/leak_guard.py PHOTOS VIDEOS

PHOTOS is a folder of different photos, and VIDEOS one of videos.
"""

import io
import random
import sys
import time
from itertools import combinations, islice
from pathlib import Path
from tempfile import TemporaryDirectory

from inputs import write_json, write_tasks
from PIL import Image, ImageEnhance, ImageOps

from labinstruct import load_tasks
from labinstruct.benchmark.folder import require_inputs
from labinstruct.benchmark.leaks import Split, find_leaks
from labinstruct.sim import world
from labinstruct.sim.data import scenarios
from labinstruct.video.cutting import duration, picture_at
from labinstruct.video.likeness import Gallery, Thumbnail, is_near_copy
from labinstruct.video.pictures import read_photo

SEEDS = 100


def saved(picture: Image.Image, quality: int = 75) -> Image.Image:
    picture.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file)


def scaled(picture: Image.Image, across: float, down: float) -> Image.Image:
    return saved(picture.resize((int(picture.width * across), int(picture.height * down))))


COPIES = {
    "JPEG 75": saved,
    "JPEG 30": lambda p: saved(p, 30),
    "twice the size": lambda p: scaled(p, 2, 2),
    "half the size": lambda p: scaled(p, 0.5, 0.5),
    "stretched": lambda p: scaled(p, 1.5, 1),
    "5 % brighter": lambda p: ImageEnhance.Brightness(p).enhance(1.05),
    "cropped by 5 % a side": lambda p: ImageOps.crop(p, (p.width // 20, p.height // 20)),
    "mirrored": ImageOps.mirror,
}


def copies(pairs: list[tuple[Image.Image, Image.Image]]) -> int:
    return sum(is_near_copy(*map(Thumbnail.of, pair)) for pair in pairs)


def benches(seed: int, count: int) -> list[Image.Image]:
    return [
        Image.fromarray(world.render(scenario.bench, [])[0])
        for scenario in islice(scenarios(seed), count)
    ]


def errors(photos: list[Image.Image], videos: list[Path]) -> None:
    for name, pictures in (("photos", photos), ("simulated", benches(0, 204))):
        for change, copy in COPIES.items():
            missed = len(pictures) - copies([(p, copy(p)) for p in pictures])
            print(f"{name}, {change}: {missed} of {len(pictures)} missed")
    pairs = list(combinations(photos, 2))
    print(f"different photos: {copies(pairs)} of {len(pairs)} refused")

    refused = 0
    for seed in range(SEEDS):
        pictures = list(map(Thumbnail.of, benches(seed, 780)))
        training = Gallery(pictures[268:])
        refused += sum(len(training.find(picture)[0]) for picture in pictures[:268])
    print(f"the demo's splits: {refused} of {SEEDS * 512 * 268:,} pairs refused")

    films = [[picture_at(v, second) for second in range(int(duration(v)) - 1)] for v in videos]
    for gap in (1, 5):
        pairs = [pair for film in films for pair in zip(film, film[gap:], strict=False)]
        print(f"frames of one video, {gap} s apart: {copies(pairs)} of {len(pairs)} refused")


def timing(photos: list[Image.Image], count: int) -> tuple[float, float]:
    """Seconds for the guard, and for opening each first frame, which `train` does anyway."""
    draw = random.Random(count)
    words = [f"word{n}" for n in range(300)]
    with TemporaryDirectory() as folder:
        root = Path(folder)
        (root / "first_frames").mkdir()
        for task in write_tasks(root, count + 204):
            spec = {"prompt_for_gen": " ".join(draw.choices(words, k=120))}
            write_json(root / "specs" / f"{task.id}_spec.json", spec)
            photo = draw.choice(photos)
            left, top = (draw.uniform(0, side / 2) for side in photo.size)
            box = (left, top, left + photo.width / 2, top + photo.height / 2)
            photo.resize((1280, 720), Image.Resampling.BILINEAR, box).save(task.first_frame)
        tasks = load_tasks(root)
        started = time.perf_counter()
        find_leaks(Split(tasks[204:], root), {"test": Split(tasks[:204], root)})
        guarded = time.perf_counter()
        require_inputs(tasks)
        return guarded - started, time.perf_counter() - guarded


if __name__ == "__main__":
    photos = [read_photo(path) for path in sorted(Path(sys.argv[1]).iterdir())]
    errors(photos, sorted(Path(sys.argv[2]).iterdir()))
    (small, _), (large, opening) = timing(photos, 1000), timing(photos, 10_000)
    print(f"10,000 tasks: {large:.1f} s, {large / small:.1f} times 1,000 tasks' time,")
    print(f"and {large / opening:.2f} of the time to open their first frames")
