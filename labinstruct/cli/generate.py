import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from labinstruct.caveats import Caveat, printed
from labinstruct.cli.flags import (
    GenerationFlags,
    HostingFlags,
    LevelFlag,
    LoadingFlags,
    PlannerFlags,
    flags_for,
    given,
)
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
from labinstruct.eval.one_video import Judging, generate_one, task_of, work_folder
from labinstruct.eval.run import GenerateOptions, seen_by, tasks_to_generate
from labinstruct.eval.samples import sample_folder, sample_numbers, sample_seed, video_path
from labinstruct.files import locked
from labinstruct.liveness import HANG_TIMEOUT
from labinstruct.models.base import Generator
from labinstruct.models.choosing import is_hosted, open_generator
from labinstruct.models.hosted.settings import Hosting
from labinstruct.models.settings import FrameCounts, LoadingSettings
from labinstruct.progress import printable
from labinstruct.reward.evaluator import Evaluator
from labinstruct.reward.judges.served import serving
from labinstruct.reward.judges.settings import JudgeSettings
from labinstruct.reward.judges.shared import open_judge
from labinstruct.schema import nest, validate

logger = logging.getLogger(__name__)

JudgeFlags: Any = flags_for(JudgeSettings, "judge.")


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
    stepwise: bool = False,
    candidates: int = 1,
    only_prepared: bool = False,
    processes: int | None = None,
    hang_timeout: float = HANG_TIMEOUT,
    video: GenerationFlags,
    loading: LoadingFlags,
    hosted: HostingFlags,
    planner: PlannerFlags,
    judge: JudgeFlags,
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
        stepwise: Make each video as a chain of segments of Level 1's length. A planner divides the
            instruction among them. By default, that is the judge's model.
        candidates: With --stepwise, the judge picks each segment from this many.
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
    if given(judge) and not stepwise:
        raise InputError("`generate` needs a judge only with --stepwise. To score, use `eval`.")
    keys = FrameCounts.spelt_out(given(video)) | given(planner, "planner.") | given(judge, "judge.")
    keys |= {"stepwise": stepwise, "candidates": candidates}
    options, work = (
        validate(GenerateOptions, nest(keys, "flags"), "flags"),
        out if data else work_folder(out),
    )
    if options.judge and data:
        options = options.model_copy(update={"judge": options.judge.for_tasks(data, tasks)})
    world = join_world(hang_timeout, on_cpu=settings.device == "cpu")
    generator = open_generator(
        model,
        options.video,
        lora,
        settings,
        validate(Hosting, given(hosted), "flags"),
        resume_info_in(out),
        world,
    )
    generator = options.wrap(generator, options.judge.identity() if options.judge else None, work)
    generator.require_whole(tasks)
    folders = [sample_folder(out, number) for number in sample_numbers(samples)]
    missing = 0 if image and out.exists() else count_missing(generator, folders, tasks)
    job = Job(
        processes,
        settings,
        out if data else None,
        options.judges,
        missing,
        is_hosted=is_hosted(model),
    )
    if job.needs_launching:
        return job
    # Videos of training tasks have their uses. A score of them keeps the folder's mark.
    _, marks = world.broadcast(lambda: seen_by(lora, settings, Split(tasks if data else [], data)))
    if world.is_main:
        caveats = marks + video_caveats(generator, tasks)
        for note in printed(caveats):
            logger.info(printable(note))
    judging = _judging(options, work, world, settings) if missing else nullcontext()
    if data:
        return _fill_folder(generator, tasks, samples, seed, marks, out, world, judging)

    if reason := generate_one(generator, tasks[0], seed, out, world, judging):
        logger.warning(f"Failed: {reason}")
        return 1
    if world.is_main:
        print(out)
    return 0


@contextmanager
def _judging(
    options: GenerateOptions, out: Path, world: World, loading: LoadingSettings
) -> Iterator[Evaluator | None]:
    with serving([*options.judges.values()], out, gpus_to_leave=loading.device != "cpu"):
        for each in options.judges.values():
            world.broadcast(each.check)
        if not (settings := options.judge):
            yield None
            return
        with open_judge(settings, world) as judge, settings.evaluator(judge, out, world.size) as it:
            yield it


def _fill_folder(
    generator: Generator,
    tasks: list[Task],
    samples: int,
    seed: int,
    marks: list[Caveat],
    out: Path,
    world: World,
    judging: Judging,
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
        with judging as judge:
            generate_videos(generator, folders, world, judge)
        world.close()
    if not world.is_main:
        return 0

    made = [video_path(folder, task).exists() for folder in paths.values() for task in tasks]
    print(f"{sum(made)} of {len(made)} videos are in {out}")
    return int(not all(made))
