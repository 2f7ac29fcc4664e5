from pathlib import Path
from typing import Any

from labinstruct.benchmark.folder import load_tasks, require_inputs
from labinstruct.cli.flags import flags_for, generation_settings, given
from labinstruct.eval.generating import generate_videos, why_no_video
from labinstruct.models.choosing import open_generator
from labinstruct.models.generation import Generation
from labinstruct.models.hosted.settings import Hosting
from labinstruct.models.loading import Loading
from labinstruct.progress import console
from labinstruct.schema import validate

GenerationFlags: Any = flags_for(Generation)
LoadingFlags: Any = flags_for(Loading)
HostingFlags: Any = flags_for(Hosting, "hosted.")


def run(
    *,
    model: str,
    data: Path,
    out: Path,
    lora: Path | None = None,
    level: str | None = None,
    seed: int = 0,
    video: GenerationFlags,
    loading: LoadingFlags,
    hosted: HostingFlags,
) -> int:
    """Write OUT/<task>/video.mp4 for each task. Run again, it makes only those that are missing.

    Args:
        model: A folder, a Hub id, or a short name such as wan2.2 or seedance2.0.
        data: A data folder, with first frames.
        out: The folder for the videos.
        lora: A checkpoint's or an export's folder.
        level: L1 or L2 alone.
        seed: With the task's id, it decides the noise.
    """
    tasks = load_tasks(data, level)
    require_inputs(tasks)
    generator = open_generator(
        model,
        generation_settings(video),
        lora,
        validate(Loading, given(loading), "flags"),
        validate(Hosting, given(hosted), "flags"),
    )
    for caveat in generator.caveats(tasks):
        console.print(caveat)

    failed = 0
    for task in generate_videos(generator, tasks, out, seed):
        if reason := why_no_video(out, task):
            console.print(f"Failed: {task.id}: {reason}")
            failed += 1
    print(f"{len(tasks) - failed} of {len(tasks)} videos are in {out}")
    return int(failed > 0)
