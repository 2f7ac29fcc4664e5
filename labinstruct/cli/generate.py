from pathlib import Path
from typing import Any

from labinstruct.cli.flags import flags_for, generation_settings, tasks_to_film
from labinstruct.eval.generating import generate_videos
from labinstruct.eval.samples import sample_folder, sample_numbers, sample_seed
from labinstruct.extras import require_extra
from labinstruct.models.catalogue import Model
from labinstruct.models.generation import Generation

GenerationFlags: Any = flags_for(Generation)


def run(
    *,
    model: str,
    data: Path,
    out: Path,
    lora: Path | None = None,
    level: str | None = None,
    seed: int = 0,
    samples: int = 1,
    only_prepared: bool = False,
    video: GenerationFlags,
) -> int:
    """Write OUT/<task>/video.mp4 for each task. Run again, it makes only those that are missing.

    Args:
        model: A diffusers pipeline: a folder or a Hub id.
        data: A data folder, with first frames.
        out: The folder for the videos.
        lora: A checkpoint's or an export's folder.
        level: L1 or L2 alone.
        seed: With the task's id, it decides the noise.
        samples: Videos per task. Those after the first go in OUT/sample-2/ and so on.
        only_prepared: Leave out the tasks that have no first frame yet.
    """
    require_extra("train", "Generating videos")
    tasks = tasks_to_film(data, level, only_prepared)
    found = Model.find(model)
    settings = found.complete(generation_settings(video))

    from labinstruct.models.stock import StockGenerator

    generator = StockGenerator.open(found, settings, lora)
    done = [
        task
        for n in sample_numbers(samples)
        for task in generate_videos(generator, tasks, sample_folder(out, n), sample_seed(seed, n))
    ]
    print(f"{len(done)} videos are in {out}")
    return 0
