"""Judge a folder of videos, and write the verdicts to another folder."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future, as_completed
from pathlib import Path

import numpy as np

from labinstruct.data.task import Task
from labinstruct.errors import InputError
from labinstruct.eval.generating import video_path, why_no_video
from labinstruct.files import read_json
from labinstruct.models.settings import GenerationParams
from labinstruct.origin import Maker, VideoOrigin, one_maker
from labinstruct.progress import track
from labinstruct.reward.evaluator import Evaluator, Outcome
from labinstruct.reward.judges import Identity
from labinstruct.reward.judges.prompt import DefaultPrompt
from labinstruct.reward.judges.prompt_file import BUILT_IN
from labinstruct.reward.judges.settings import JudgeSettings
from labinstruct.reward.verdict_files import VerdictFile
from labinstruct.reward.verdicts import Failure, JudgeError
from labinstruct.schema import validate
from labinstruct.video.clip import Clip
from labinstruct.video.decoding import VideoError
from labinstruct.video.sampling import sample

VIDEO_SUFFIXES = (".mp4", ".mov", ".mkv", ".webm")


def verdict_file(folder: Path, task: Task) -> VerdictFile:
    return VerdictFile(folder / f"{task.id}.json", task)


def find_video(folder: Path, task: Task) -> Path:
    """Find `<task>/video.mp4` (a generated video) or `<task>.mp4` (a reference clip).

    If neither exists, return the path that a generated video would have.
    """
    candidates = (
        folder / f"{stem}{spelling}"
        for stem in (f"{task.id}/video", task.id)
        for suffix in VIDEO_SUFFIXES
        for spelling in (suffix, suffix.upper())
    )
    return next((path for path in candidates if path.is_file()), video_path(folder, task))


def keeping_prompt(judge: JudgeSettings, verdicts: Iterable[Path]) -> JudgeSettings:
    """Folders of verdicts that were begun with our own prompt keep it."""
    if judge.kind != "hosted" or judge.prompt_file:
        return judge
    for file in (file for folder in verdicts for file in sorted(folder.glob("*.json"))):
        match read_json(file):
            case {"judge": {"prompt": DefaultPrompt.fingerprint}}:
                return judge.model_copy(update={"prompt_file": BUILT_IN})
            case {"judge": dict()}:
                break
    return judge


def refuse_other_judges(judge: Identity, tasks: Sequence[Task], verdicts: Path) -> None:
    for task in tasks:
        file = verdict_file(verdicts, task)
        stored = file.read()
        # A different number of votes is still the same judge. The cache keeps the earlier votes.
        if stored and stored.identity.model_copy(update={"votes": judge.votes}) != judge:
            raise InputError(
                f"{file.path} was judged by {stored.identity}, not by {judge}. "
                "Give each judge its own --out."
            )


def stored_makers(verdicts: Path) -> dict[str, Maker]:
    """Return the maker that each verdict file in a folder records, whatever its task is."""
    documents = {str(file): read_json(file) for file in sorted(verdicts.glob("*.json"))}
    return {
        file: validate(VideoOrigin, document["video_origin"], file).maker
        for file, document in documents.items()
        if isinstance(document, dict) and document.get("video_origin")
    }


def tie_verdicts(tasks: Sequence[Task], folders: Sequence[tuple[Path, Path]]) -> None:
    """Set aside the verdicts of replaced videos, before an interruption could leave them behind.

    `folders` pairs a folder of videos with its folder of verdicts. Videos of different makers
    are refused.
    """
    pairs = [
        (find_video(videos, task), verdict_file(verdicts, task))
        for videos, verdicts in folders
        for task in tasks
    ]
    makers: dict[str, Maker] = {}
    for _, verdicts in folders:
        makers |= stored_makers(verdicts)
    for video, file in pairs:
        if origin := file.origin_of(video):
            makers.pop(str(file.path), None)
            makers[str(video)] = origin.maker
    one_maker(makers.items(), "Give each model its own folder of videos, and its own --out.")
    for video, file in pairs:
        file.tie_to(video)


def try_judge(evaluator: Evaluator, planned: Sequence[tuple[Task, GenerationParams]]) -> None:
    """Check that the judge answers, before any time is spent on generating.

    The test video is a still image as long as the longest planned video, because servers limit the
    number of images in a request. Among videos of that length, it has the largest one's size.
    """
    task, params = max(planned, key=lambda each: (each[1].frames / each[1].fps, each[1].pixels))
    still = np.asarray(params.fit(task.photo()))
    clip = Clip(np.broadcast_to(still, (params.frames, *still.shape)), params.fps)
    try:
        evaluator.ask(task, sample(clip))
    except (JudgeError, VideoError) as error:
        raise InputError(
            f"The judge {evaluator.judge.identity.model} did not answer a test video: "
            f"{Failure.of(error).reason.rstrip('.')}. Nothing was generated. "
            "Check the judge's settings."
        ) from None


def judge_videos(evaluator: Evaluator, tasks: Iterable[Task], videos: Path, verdicts: Path) -> None:
    wait_for_verdicts([submit_video(evaluator, task, videos, verdicts) for task in tasks])


def submit_video(
    evaluator: Evaluator, task: Task, videos: Path, verdicts: Path
) -> Future[Outcome] | None:
    """Start judging a task's video. If the model gave none, record why, and return None."""
    video, file = find_video(videos, task), verdict_file(verdicts, task)
    file.tie_to(video)
    if not video.exists() and (reason := why_no_video(videos, task)):
        file.write_failure(Failure.of(reason))
        return None
    return evaluator.submit(task, video, file.path)


def wait_for_verdicts(submitted: Sequence[Future[Outcome] | None]) -> None:
    pending = [future for future in submitted if future]
    for future in track(as_completed(pending), "Judging", len(pending)):
        future.result()
