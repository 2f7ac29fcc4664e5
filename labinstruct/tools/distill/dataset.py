"""The dataset for distillation: a run's rollouts with their verdicts, split by source video."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Self

from labinstruct.data.contamination import reasons_in
from labinstruct.data.folder import load_tasks
from labinstruct.data.groups import source_of
from labinstruct.data.leaks import Split, find_leaks
from labinstruct.data.splits import split_sources
from labinstruct.data.task import Task
from labinstruct.errors import InputError
from labinstruct.eval.audit_folder import BORROWING_CONTROLS, ORIGINAL, AuditFolder
from labinstruct.eval.rating_study import STUDY, Study
from labinstruct.eval.samples import verdict_file
from labinstruct.files import sampled_digest
from labinstruct.reward.judges import Identity, distinct
from labinstruct.reward.verdict_files import VerdictFile
from labinstruct.reward.verdicts import Answer, JudgeError
from labinstruct.runs.folder import RunFolder, kept_rollouts
from labinstruct.seeds import derive_seed
from labinstruct.video.decoding import VideoError
from labinstruct.video.sampling import sample

UNSEEN_SHARE = 0.2
MAX_UNSEEN_VIDEOS = 300
WHY_REFUSED = "A judge trained on held-out tasks would leak them to the model that it rewards."


@dataclass(frozen=True)
class Example:
    """One video with its labels."""

    task: Task
    video: Path
    answers: Sequence[Answer]
    teacher: Identity | None
    """The judge that gave the answers, or None if a person gave them."""
    variant: str | None = None
    """For a clip from an audit, the name of its control, or "original". A rollout has none."""


@dataclass(frozen=True)
class DistillDataset:
    training: list[Example]
    unseen: list[Example]
    """The test set. The teacher labelled it, and it shares no source video with `training`."""
    stale: Sequence[Path] = ()
    """The videos that were left out, because their verdicts' fingerprints do not match them."""

    @classmethod
    def of(
        cls,
        run: RunFolder,
        ratings: Sequence[Path],
        limit: int | None,
        seed: int,
        audits: Sequence[Path] = (),
    ) -> Self:
        """Build the dataset from at most `limit` rollouts that the teacher labelled.

        Human ratings and the audits' clips do not count towards `limit`. Ratings replace the
        teacher's labels on the videos that were rated.
        """
        rollouts, material = _checked_rollouts(run)
        human = [example for folder in ratings for example in _rated(folder, rollouts)]
        rated_sources = {source_of(example.task) for example in human}
        sources = sorted(
            {source_of(task) for task, _ in rollouts},
            key=lambda source: (source in rated_sources, derive_seed(seed, "unseen", source)),
        )
        drawn = dict.fromkeys(sources[: max(1, round(UNSEEN_SHARE * len(sources)))], "dev")
        # Sources that show the same footage as a test source are test sources too.
        sides = split_sources(material, 0, drawn)
        test_sources = {source for source in sources if sides[source] == "dev"}
        if len(test_sources) == len(sources):
            raise InputError(
                f"{run.path} has rollouts of only one source video. Distilling needs at least "
                "two, because one is kept for testing. Tasks that state no source count as one if "
                "they have much the same view."
            )

        # Changing the word "lesson" would change the dataset, and so the judge's fingerprint.
        rollouts.sort(key=lambda r: derive_seed(seed, "lesson", *r[1].parts[-4:]))
        total = limit or len(rollouts)
        test_size = min(MAX_UNSEEN_VIDEOS, max(1, round(UNSEEN_SHARE * total)))
        stale: list[Path] = []
        test_rollouts = [r for r in rollouts if source_of(r[0]) in test_sources]
        unseen = list(islice(_judged(test_rollouts, stale), test_size))
        rated = {example.video for example in human}
        others = [r for r in rollouts if source_of(r[0]) not in test_sources and r[1] not in rated]
        training = list(islice(_judged(others, stale), total - len(unseen)))
        training += [example for example in human if source_of(example.task) not in test_sources]
        if not (training and unseen):
            raise InputError(
                f"{run.path} has too few judged rollouts for both a training set and a test set. "
                + (_describe_stale(stale) if stale else "Train for more steps first.")
            )
        _refuse_mixed_teachers([*unseen, *training])
        dataset = cls(training, unseen, stale)
        tasks = {task.id: task for task, _ in others}
        for folder in dict.fromkeys(folder.resolve() for folder in audits):
            for variant, video, verdicts in _audit_clips(folder, tasks, dataset.teacher):
                if example := _example(video, verdicts, stale):
                    training.append(replace(example, variant=variant))
        return dataset

    @property
    def notes(self) -> list[str]:
        return [_describe_stale(self.stale)] if self.stale else []

    @property
    def teacher(self) -> Identity:
        return next(example.teacher for example in self.unseen if example.teacher)

    def to_jsonl(self, run: RunFolder) -> str:
        rows = (
            {
                "split": split,
                "task_id": example.task.id,
                "video": _name_of(example, run),
                "labelled_by": example.teacher.model if example.teacher else "human",
                "questions": [answer.item.question for answer in example.answers],
                "verdicts": [answer.verdict for answer in example.answers],
            }
            for split, examples in (("train", self.training), ("unseen", self.unseen))
            for example in examples
        )
        return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def _refuse_mixed_teachers(examples: Sequence[Example]) -> None:
    first, *others = distinct(example.teacher for example in examples if example.teacher)
    if others:
        raise InputError(
            f"Some rollouts were judged by {first.why_not(others[0])}. A student has one teacher, "
            "so move the other judge's rounds out of rollouts/."
        )


def _name_of(example: Example, run: RunFolder) -> str:
    """Return the video's path in its run or its audit."""
    folder = example.video.parents[2] if example.variant else run.path
    return example.video.relative_to(folder).as_posix()


def _checked_rollouts(run: RunFolder) -> tuple[list[tuple[Task, Path]], Split]:
    """Return the run's rollouts and their tasks, of which none leaks a held-out task."""
    if (record := run.record()) is None:
        raise InputError(
            f"{run.path} is not a run. Give the --out folder of `train`. Only rollouts can be "
            "distilled, because an evaluation's verdicts are on held-out tasks."
        )
    if reasons := reasons_in(run.path):
        raise InputError(f"{run.path} is contaminated: {reasons[0]}. {WHY_REFUSED}")
    data = record.recipe.data
    train = Path(data.train)
    rollouts = kept_rollouts(run, train)
    tasks = Split(list({task.id: task for task, _ in rollouts}.values()), train)
    # Without data.dev, the run itself kept its dev tasks apart from the rollouts.
    folders = {name: Path(f) for name, f in (("dev", data.dev), ("test", data.test)) if f}
    splits = {name: Split(load_tasks(folder), folder) for name, folder in folders.items()}
    if (leaks := find_leaks(tasks, splits)).pairs:
        raise InputError(
            f"These rollouts share material with held-out tasks:\n{leaks}\n{WHY_REFUSED}"
        )
    return rollouts, tasks


def _audit_clips(
    folder: Path, tasks: Mapping[str, Task], teacher: Identity
) -> list[tuple[str, Path, VerdictFile]]:
    """Return the judged clips that show only the student's training `tasks`, by variant."""
    audit = AuditFolder(folder)
    record, clips = audit.record(), []
    for variant in (ORIGINAL, *record.controls):
        for task in tasks.values():
            if variant in BORROWING_CONTROLS and record.borrowed_from.get(task.id) not in tasks:
                continue
            file = verdict_file(audit.verdicts(variant), task)
            if stored := file.read():
                if stored.identity != teacher:
                    raise InputError(
                        f"{folder} is an audit of {stored.identity}, but the run's judge is "
                        f"{teacher}. Give an audit of the run's judge."
                    )
                clips.append((variant, audit.video(variant, task.id), file))
    if not clips:
        raise InputError(
            f"{folder} has no judged clip of the student's training tasks, and its tasks may be "
            "held-out. Run `labinstruct audit` on the run's data.train, with a new --out."
        )
    return clips


def _judged(rollouts: Sequence[tuple[Task, Path]], stale: list[Path]) -> Iterator[Example]:
    for task, video in rollouts:
        if example := _example(video, VerdictFile(video.with_suffix(".json"), task), stale):
            yield example


def _example(video: Path, file: VerdictFile, stale: list[Path]) -> Example | None:
    """Return the video with its verdicts, if it has any. Add it to `stale` if it has changed."""
    if not (stored := file.read()):
        return None
    try:
        answers = file.answers_of(stored.identity, sample(video))
    except (VideoError, JudgeError):
        answers = None
    if not answers:
        stale.append(video)
        return None
    return Example(file.task, video, answers, stored.identity)


def _describe_stale(stale: Sequence[Path]) -> str:
    return (
        f"Videos left out, because their verdicts are on other frames or another checklist: "
        f"{len(stale):,}, such as {stale[0]}. Their videos or tasks have changed, or another "
        "version of PyAV decodes them differently."
    )


def _rated(folder: Path, rollouts: Sequence[tuple[Task, Path]]) -> Iterator[Example]:
    """Yield one example per rater, so that the student learns to be unsure where raters differ."""
    if (study := Study.saved_in(folder)) is None:
        raise InputError(f"{folder} has no {STUDY}. Give the --out of `rate RUN/rollouts`.")
    ids = {video.task for model in study.models for video in model.videos}
    own = {(t.id, sampled_digest(video)): (t, video) for t, video in rollouts if t.id in ids}
    raters = study.raters
    for model in study.models:
        for video in model.videos:
            found = own.get((video.task, video.digest))
            if not (found and video.is_at(found[1])):
                raise InputError(
                    f"{folder} rates {video.path}, which is not a rollout of this run and may be "
                    f"held-out. {WHY_REFUSED} Run `rate RUN/rollouts` with a new --out."
                )
            task, path = found
            for rating in study.ratings(raters, model, video, task):
                if rating.answers:  # not if a question was reworded after it was rated
                    yield Example(task, path, rating.answers, None)
