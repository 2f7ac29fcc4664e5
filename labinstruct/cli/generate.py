from pathlib import Path
from typing import Any

from labinstruct.benchmark.folder import load_tasks, require_inputs
from labinstruct.cli.flags import flags_for, generation_settings
from labinstruct.eval.generating import generate_videos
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
    """
    require_extra("train", "Generating videos")
    tasks = load_tasks(data, level)
    require_inputs(tasks)
    found = Model.find(model)
    settings = found.complete(generation_settings(video))

    from labinstruct.models.stock import StockGenerator

    done = list(generate_videos(StockGenerator.open(found, settings, lora), tasks, out, seed))
    print(f"{len(done)} videos are in {out}")
    return 0
