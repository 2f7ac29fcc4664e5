import logging
from pathlib import Path

from labinstruct.benchmark.contamination import carry_mark
from labinstruct.caveats import (
    texts,
)
from labinstruct.cli.flags import tasks_to_film
from labinstruct.cli.model_flags import (
    GenerationFlags,
    HostingFlags,
    LoadingFlags,
    generator_of,
    video_settings,
)
from labinstruct.distributed.world import join_world
from labinstruct.eval.generating import generate_videos, own_tasks, video_path, why_no_video
from labinstruct.eval.samples import sample_folder, sample_numbers, sample_seed
from labinstruct.liveness import HANG_TIMEOUT
from labinstruct.progress import printable

logger = logging.getLogger(__name__)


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
    hang_timeout: float = HANG_TIMEOUT,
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
        samples: Videos per task. Those after the first go in OUT/sample-2/ and so on.
        only_prepared: Leave out the tasks that have no first frame yet.
        hang_timeout: A job of several processes ends if one of them makes no progress for this
            many seconds.
    """
    tasks = tasks_to_film(data, level, only_prepared)
    generator = generator_of(model, lora, video_settings(video), loading, hosted, out)
    world = join_world(hang_timeout)
    if world.is_main:
        for note in texts(generator.caveats(tasks)) + generator.warnings(tasks):
            logger.warning(printable(note))

    folders = {number: sample_folder(out, number) for number in sample_numbers(samples)}
    own = own_tasks(world, generator, tasks, list(folders.values()))
    for number, folder in folders.items():
        for task in generate_videos(generator, own, folder, sample_seed(seed, number)):
            carry_mark(lora, out)  # with the first video, since there may be no last
            if reason := why_no_video(folder, task):
                logger.warning(f"Failed: {(folder / task.id).relative_to(out)}: {reason}")
    world.close()
    if not world.is_main:
        return 0

    made = [video_path(folder, task).exists() for folder in folders.values() for task in tasks]
    print(f"{sum(made)} of {len(made)} videos are in {out}")
    return int(not all(made))
