"""Find existing videos of the tasks in a folder, and copy them into an evaluation's layout."""

import filecmp
import logging
import re
import shutil
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from labinstruct.caveats import OTHER_INSTRUCTIONS, Caveat
from labinstruct.data.contamination import caveats_of
from labinstruct.data.task import Task
from labinstruct.errors import MAX_PROBLEMS_SHOWN, InputError, Problems
from labinstruct.eval.evaluation import MANIFEST, Evaluation
from labinstruct.eval.samples import VIDEO_SUFFIXES, find_video, sample_folder, verdict_file
from labinstruct.files import staged
from labinstruct.origin import META, VideoFile
from labinstruct.reward.verdict_files import VerdictFile
from labinstruct.schema import fold, validate

logger = logging.getLogger(__name__)

COMFYUI_COUNTER = re.compile(r"_[0-9]{5}_?$")
# A path within the folder, without its suffix. The model's part is as short as it can be.
LAYOUT = re.compile(
    r"(?:(?P<model>[^/]+)/)??(?:videos/)?(?:sample-(?P<sample>[1-9][0-9]*)/)?"
    r"(?P<name>(?!video$)[^/]+)(?:/video)?"
)


@dataclass(frozen=True)
class VideoSet:
    """The videos of one model."""

    name: str
    """Its folder within --out. It is empty if the model has no others beside it."""
    files: Mapping[tuple[int, str], Path]
    """By the sample's number and the task's id."""
    caveats: Sequence[Caveat]
    task_ids: frozenset[str] | None
    """The tasks that it was made for, if it comes from an evaluation."""

    def evaluation(self, out: Path, tasks: Sequence[Task], shows_best_of: bool) -> Evaluation:
        own = [task for task in tasks if self.task_ids is None or task.id in self.task_ids]
        instructions = {task.id: task.instruction for task in own}
        files = {key: file for key, file in self.files.items() if key[1] in instructions}
        if not files:
            raise InputError(f"{self.name or '--videos'} has no video of the chosen tasks.")
        caveats = list(self.caveats)
        for (_, task), file in files.items():
            meta = video.meta if (video := VideoFile.read(file)) else {}
            caveats += [validate(Caveat, each, file) for each in meta.get("caveats", ())]
            if meta.get("instruction") not in (None, instructions[task]):
                caveats.append(OTHER_INSTRUCTIONS)
        samples = max(number for number, _ in self.files)
        return Evaluation(out / self.name, own, [*dict.fromkeys(caveats)], samples, shows_best_of)

    def refuse_others_in(self, evaluation: Evaluation, all_tasks: Sequence[Task]) -> None:
        """Only a video that has no verdicts, such as a damaged one, may be replaced."""
        chosen = {task.id for task in evaluation.tasks}
        for number, (videos, verdicts) in evaluation.by_sample.items():
            for task in all_tasks:
                there, ours = find_video(videos, task), self.files.get((number, task.id))
                if not there.exists():
                    if task.id not in chosen:  # the others' verdicts are about to be set aside
                        _require_about(verdict_file(verdicts, task), ours)
                    continue
                if ours and filecmp.cmp(ours, there, shallow=False):
                    continue
                is_a_copy = not there.with_name(META).exists()
                if not (ours and is_a_copy) or verdict_file(verdicts, task).path.exists():
                    raise InputError(
                        f"{there} is not one of the videos in --videos. Choose another --out, or "
                        "remove that file."
                    )

    def copy_to(self, evaluation: Evaluation) -> bool:
        """Say whether a video was new. With copies, the evaluation outlives the original folder."""
        chosen, has_copied = {task.id: task for task in evaluation.tasks}, False
        for (number, task), file in self.files.items():
            if task not in chosen:
                continue
            videos = sample_folder(evaluation.videos, number)
            if (there := find_video(videos, chosen[task])).exists():
                if filecmp.cmp(file, there, shallow=False):
                    continue
                there.unlink()
            copies = {META: file.with_name(META)} if file.stem == "video" else {}
            for name, source in (copies | {f"video{file.suffix.lower()}": file}).items():
                if source.exists():
                    with staged(videos / task / name) as stage:
                        shutil.copyfile(source, stage)
            has_copied = True
        return has_copied


def _require_about(verdicts: VerdictFile, video: Path | None) -> None:
    """Verdicts outlive their copy of a video, and only that tells which model they are about."""
    origin = stored.video_origin if (stored := verdicts.read()) else None
    if origin and not origin.maker and (not video or origin.is_outdated_by(VideoFile.read(video))):
        raise InputError(
            f"{verdicts.path} is not about one of the videos in --videos. Choose another --out, or "
            "remove that file."
        )


def find_video_sets(folder: Path, tasks: Sequence[Task], out: Path) -> list[VideoSet]:
    """Return the folder's videos as one set, or else a set for each subfolder that has some."""
    if not folder.is_dir():
        raise InputError(f"--videos is {folder}, but there is no such folder.")
    by_name = defaultdict(list)
    for task in tasks:
        by_name[fold(task.id)].append(task.id)
    found: dict[str, dict[tuple[int, str], Path]] = defaultdict(dict)
    problems, files = Problems(), _video_files(folder, out)
    for file in files:
        if not (path := LAYOUT.fullmatch(file.relative_to(folder).with_suffix("").as_posix())):
            continue
        names = {path["name"], COMFYUI_COUNTER.sub("", path["name"])}
        matches = {id_ for name in names for id_ in _ids_named(name, by_name)}
        if len(matches) > 1:
            problems.messages.append(f"{file} fits {' and '.join(sorted(matches))}. Rename it.")
        elif matches:
            key = int(path["sample"] or 1), matches.pop()
            first = found[path["model"] or ""].setdefault(key, file)
            if first != file and not filecmp.cmp(first, file, shallow=False):
                problems.messages.append(
                    f"{first} and {file} are both videos of {key[1]}. Remove one, or move it into "
                    "a subfolder named sample-2."
                )
    problems.raise_if_any()
    models = {"": found[""]} if "" in found else found
    _name_unused(sorted({*files}.difference(*(each.values() for each in models.values()))))
    if not models:
        raise InputError(
            f"{folder} has no video of these tasks, such as {tasks[0].id}/video.mp4 or "
            f"{tasks[0].id}.mp4. Check --videos and --data."
        )
    return [
        _described(VideoSet(name, each, (), None), folder / name) for name, each in models.items()
    ]


def _ids_named(name: str, by_name: Mapping[str, list[str]]) -> list[str]:
    ids = by_name.get(fold(name), [])
    return [name] if name in ids else ids


def _video_files(folder: Path, out: Path) -> list[Path]:
    """Links to folders are followed. Hidden files are left out, and so is an --out within."""
    is_out_within = not folder.resolve().is_relative_to(out.resolve())
    paths = (path for depth in range(1, 6) for path in folder.glob("/".join(["[!.]*"] * depth)))
    return sorted(
        path
        for path in paths
        if path.suffix.lower() in VIDEO_SUFFIXES
        and path.is_file()
        and not (is_out_within and path.resolve().is_relative_to(out.resolve()))
    )


def _name_unused(files: Sequence[Path]) -> None:
    for file in files[:MAX_PROBLEMS_SHOWN]:
        logger.warning(f"Not used, because its name or its folder fits no task: {file}")
    if (rest := len(files) - MAX_PROBLEMS_SHOWN) > 0:
        logger.warning(f"{rest:,} more files are not used.")


def _described(videos: VideoSet, folder: Path) -> VideoSet:
    """Add what the folder says about its videos, in its marks or as an evaluation."""
    videos = replace(videos, caveats=caveats_of(folder) + caveats_of(folder / "videos"))
    home = folder.resolve().parent if folder.resolve().name == "videos" else folder
    if not (home / MANIFEST).exists():
        return videos
    saved = Evaluation.saved_in(home)
    ids = frozenset(task.id for task in saved.tasks)
    return replace(videos, caveats=[*videos.caveats, *saved.caveats], task_ids=ids)
