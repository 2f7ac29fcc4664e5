import logging
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from labinstruct.caveats import Caveat, printed
from labinstruct.cli.flags import GenerationFlags, HostingFlags, LevelFlag, LoadingFlags, given
from labinstruct.cli.job import Job
from labinstruct.data.contamination import mark
from labinstruct.data.leaks import Split
from labinstruct.data.task import Task
from labinstruct.distributed.launch import join_world
from labinstruct.distributed.world import World
from labinstruct.errors import InputError
from labinstruct.eval.generating import (
    VideoFolder,
    adopt_videos,
    count_missing,
    generate_videos,
    refuse_other_videos,
    resume_info_in,
    video_caveats,
    why_no_video,
)
from labinstruct.eval.one_video import generate_one, task_of
from labinstruct.eval.run import seen_by, tasks_to_generate
from labinstruct.eval.samples import sample_folder, sample_numbers, sample_seed, video_path
from labinstruct.files import locked
from labinstruct.liveness import HANG_TIMEOUT
from labinstruct.models.base import Generator
from labinstruct.models.choosing import is_hosted, open_generator
from labinstruct.models.hosted.settings import Hosting
from labinstruct.models.settings import FrameCounts, GenerationSettings, LoadingSettings
from labinstruct.progress import printable
from labinstruct.schema import nest, validate

logger = logging.getLogger(__name__)


def run(
    *,
    model: str,
    out: Path,
    data: Path | None = None,
    image: Path | None = None,
    prompt: str | None = None,
    lora: Path | None = None,
    instructions: Path | None = None,
    level: LevelFlag = None,
    seed: int = 0,
    samples: int = 1,
    only_prepared: bool = False,
    processes: int | None = None,
    hang_timeout: float = HANG_TIMEOUT,
    video: GenerationFlags,
    loading: LoadingFlags,
    hosted: HostingFlags,
) -> int | Job:
    """Write OUT/<task>/video.mp4 for each task. A rerun makes only the videos that are missing.

    With --image and --prompt instead of --data, write one video to OUT, which ends in .mp4.

    Args:
        model: A folder, a Hub id, or a short name such as wan2.2 or seedance2.0.
        out: The folder for the videos. With --image, it is the video's file.
        data: A data folder with first frames.
        image: The photo from which a single video starts.
        prompt: The instruction for that video.
        lora: The adapter to add to the model: a checkpoint, an export or a .safetensors file.
        instructions: A file with another instruction for each task: a CSV file with the columns
            task_id and instruction, or a JSON object from task id to instruction.
        level: Generate only for the tasks of this level. With --image, it sets the default number
            of frames, and is L1 unless you give it.
        seed: The seed of the noise, which also depends on each task's id.
        samples: The number of videos for each task. The second goes in OUT/sample-2/, and so on.
        only_prepared: Leave out the tasks that have no first frame yet.
        processes: The number of processes to start. The default is one for each visible GPU, or
            1 without a GPU.
        hang_timeout: A job of several processes ends if one of them makes no progress for this
            many seconds.
    """
    if data and not image and prompt is None:
        tasks = tasks_to_generate(data, level, only_prepared, instructions)
    elif image and prompt is not None and not data:
        if samples != 1 or only_prepared or instructions:
            raise InputError(
                "--samples, --only-prepared and --instructions need --data. "
                "For another video of this photo, change --seed."
            )
        if out.suffix.lower() != ".mp4":
            raise InputError(f"--out is {out}. With --image, name a file that ends in .mp4.")
        tasks = [task_of(image, prompt, level)]
    else:
        raise InputError("Give either --data, or both --image and --prompt.")
    settings = validate(LoadingSettings, given(loading), "flags")
    world = join_world(hang_timeout, on_cpu=settings.device == "cpu")
    generator = open_generator(
        model,
        validate(GenerationSettings, nest(FrameCounts.spelt_out(given(video)), "flags"), "flags"),
        lora,
        settings,
        validate(Hosting, given(hosted), "flags"),
        resume_info_in(out),
        world,
    )
    generator.require_whole(tasks)
    folders = [sample_folder(out, number) for number in sample_numbers(samples)]
    missing = 0 if image and out.exists() else count_missing(generator, folders, tasks)
    job = Job(
        processes, settings, out if data else None, videos=missing, is_hosted=is_hosted(model)
    )
    if job.needs_launching:
        return job
    # Videos of training tasks have their uses. A score of them keeps the folder's mark.
    _, marks = world.broadcast(lambda: seen_by(lora, settings, Split(tasks if data else [], data)))
    if world.is_main:
        caveats = marks + video_caveats(generator, tasks)
        for note in printed(caveats):
            logger.info(printable(note))
    if data:
        return _fill_folder(generator, tasks, samples, seed, marks, out, world)

    if reason := generate_one(generator, tasks[0], seed, out, world):
        logger.warning(f"Failed: {reason}")
        return 1
    if world.is_main:
        print(out)
    return 0


def _fill_folder(
    generator: Generator,
    tasks: list[Task],
    samples: int,
    seed: int,
    marks: list[Caveat],
    out: Path,
    world: World,
) -> int:
    def when_done(folder: Path, task: Task) -> None:
        for caveat in marks:  # with the first video, since there may be no last
            mark(out, [], caveat)
        if reason := why_no_video(folder, task):
            logger.warning(f"Failed: {(folder / task.id).relative_to(out)}: {reason}")

    paths = {number: sample_folder(out, number) for number in sample_numbers(samples)}
    folders = [
        VideoFolder(path, tasks, sample_seed(seed, number), partial(when_done, path))
        for number, path in paths.items()
    ]
    with locked(out) if world.is_main else nullcontext():
        for each in folders:
            world.broadcast(partial(refuse_other_videos, generator, tasks, each.path, each.seed))
            world.broadcast(partial(adopt_videos, generator, tasks[0], each.path))
        generate_videos(generator, folders, world)
        world.close()
    if not world.is_main:
        return 0

    made = [video_path(folder, task).exists() for folder in paths.values() for task in tasks]
    print(f"{sum(made)} of {len(made)} videos are in {out}")
    return int(not all(made))
