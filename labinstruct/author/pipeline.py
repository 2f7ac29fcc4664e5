"""Draft all tasks in parallel, and update the data folders to match the drafts."""

from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from labinstruct.author.draft import Draft
from labinstruct.author.inputs import TaskInput
from labinstruct.author.provenance import FOLDER, Provenance
from labinstruct.author.publishing import SPLITS, origin_keys, publish, split_of, withdraw
from labinstruct.author.splitting import assign_splits, read_splits
from labinstruct.author.stages import Stages
from labinstruct.author.writer import DraftFailed, Writer
from labinstruct.benchmark.folder import short_list
from labinstruct.benchmark.groups import source_of
from labinstruct.errors import InputError, RunStopped
from labinstruct.files import sole_use
from labinstruct.progress import track
from labinstruct.reward.evaluator import Evaluator
from labinstruct.reward.judges.settings import JudgeSettings
from labinstruct.reward.verdicts import Failure


@dataclass
class Outcome:
    """What happened to each task, by its id. The field names are the keys of `--json`."""

    placed: dict[str, str] = field(default_factory=dict)
    """The split of each finished task."""
    approved: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    review: dict[str, list[str]] = field(default_factory=dict)
    withdrawn: list[str] = field(default_factory=list)
    """The tasks that were removed from the data folders, because no input lists them now."""

    @contextmanager
    def recording_failure(self, task_id: str) -> Iterator[None]:
        try:
            yield
        except DraftFailed as error:
            self.failed.setdefault(task_id, Failure.of(error).reason)


@dataclass
class Pipeline:
    out: Path
    settings: JudgeSettings
    attempts: int
    proposals: int
    dev_share: float
    outcome: Outcome = field(default_factory=Outcome)
    _finished: list[tuple[Draft, list[str]]] = field(default_factory=list)
    """Each draft with its outdated files. `Stages` is not kept, as its frames use much memory."""

    def run(self, inputs: Sequence[TaskInput]) -> Outcome:
        taken = [name for name in (*SPLITS, "drafts") if (self.out / name).exists()]
        if taken and not (self.out / FOLDER).exists():
            raise InputError(
                f"{self.out} already holds {', '.join(taken)}, which `labinstruct author` did not "
                "write. Choose another --out."
            )
        read_splits(self.out)  # report a broken splits.json before any request is paid for
        self.settings.check()
        judge = self.settings.open()
        with _locked(self.out), self.settings.evaluator(judge, self.out) as evaluator:
            try:
                self._draft_all(inputs, evaluator)
            except RunStopped:  # at the spending limit, the finished tasks are still usable
                self._publish()
                raise
            self._publish()
            self._withdraw_unlisted()
        return self.outcome

    def _draft_all(self, inputs: Sequence[TaskInput], evaluator: Evaluator) -> None:
        writer = Writer(self.settings, self.out, evaluator.meter, self.attempts)
        pool = ThreadPoolExecutor(self.settings.concurrency)
        try:
            while inputs:  # the second pass drafts the proposed procedures
                drafts = (Draft(Provenance.of(self.out, task_input)) for task_input in inputs)
                work = [pool.submit(self._draft, Stages(d, writer, evaluator)) for d in drafts]
                done = track(as_completed(work), "Drafting", len(work))
                inputs = [task_input for future in done for task_input in future.result()]
        finally:
            evaluator.meter.stop(CancelledError())
            pool.shutdown(cancel_futures=True)

    def _draft(self, stages: Stages) -> list[TaskInput]:
        """Draft one task, and return the procedures that were proposed for its first frame."""
        task_input = stages.draft.input
        with self.outcome.recording_failure(task_input.id):
            stages.write_task()
            self._finished.append((stages.draft, stages.outdated))
            with self.outcome.recording_failure(task_input.id):
                stages.judge_reference()
            if self.proposals and not task_input.parent:
                stages.propose(self.proposals)
            return stages.draft.proposed()
        return []

    def _publish(self) -> None:
        finished = []
        for draft, outdated in sorted(self._finished, key=lambda each: each[0].input.id):
            with self.outcome.recording_failure(draft.input.id):  # the user may be editing it
                task = replace(draft.task(), spec=origin_keys(draft))
                finished.append((draft, outdated, task))
        splits = assign_splits(self.out, [task for *_, task in finished], self.dev_share)
        for draft, outdated, task in finished:
            with self.outcome.recording_failure(task.id):
                publish(draft, splits[source_of(task)])
                self.outcome.placed[task.id] = splits[source_of(task)]
                if draft.is_approved:
                    self.outcome.approved.append(task.id)
                elif notes := [*map(_outdated_note, outdated), *draft.review_notes()]:
                    self.outcome.review[task.id] = notes

    def _withdraw_unlisted(self) -> None:
        """A failed task keeps its last published version, and so do the tasks proposed from it."""
        outcome = self.outcome
        for draft in map(Draft, Provenance.all_in(self.out)):
            id_, parent = draft.input.id, draft.input.parent
            is_listed = id_ in outcome.placed or id_ in outcome.failed or parent in outcome.failed
            if split_of(draft) and not is_listed:
                with outcome.recording_failure(id_):
                    withdraw(draft)
                    outcome.withdrawn.append(id_)


def approve(out: Path, task_ids: Sequence[str]) -> None:
    """Record that the user has checked the current drafts of these tasks."""
    drafts = {draft.input.id.casefold(): draft for draft in map(Draft, Provenance.all_in(out))}
    splits = {key: split for key, draft in drafts.items() if (split := split_of(draft))}
    keys = {Path(id_).name.casefold(): id_ for id_ in task_ids}  # accept folder paths as well
    if unknown := [id_ for key, id_ in keys.items() if key not in splits]:
        raise InputError(
            f"{out} has no finished task {short_list(unknown)}. "
            f"Pass the names of folders in {out / 'drafts'}."
        )
    with _locked(out):
        for key in keys:
            draft = drafts[key]
            try:
                draft.provenance.record.approved = draft.fingerprint()
                publish(draft, splits[key])
            except DraftFailed as error:
                raise InputError(str(error)) from None
            draft.provenance.save()


def _locked(out: Path) -> AbstractContextManager[None]:
    return sole_use(
        out / FOLDER / ".lock", f"Another process is writing in {out}. Wait until it finishes."
    )


def _outdated_note(name: str) -> str:
    return f"{name} was edited, so it was kept, although its inputs have changed."
