"""Draft all tasks in parallel, and update the data folders to match the drafts."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

from labinstruct.errors import InputError, RunStopped
from labinstruct.progress import track
from labinstruct.reward.verdicts import Failure
from labinstruct.tools.author.documents import Bench
from labinstruct.tools.author.draft import FIRST_FRAME, Draft
from labinstruct.tools.author.inputs import Inputs, TaskInput
from labinstruct.tools.author.known_sources import why_held_out
from labinstruct.tools.author.models import Models, open_models, thread_pool
from labinstruct.tools.author.provenance import FOLDER, Provenance, locked
from labinstruct.tools.author.publishing import SPLITS, publish, split_of, withdraw
from labinstruct.tools.author.screening import HeldOut, SeenBenches, as_split, repeated_pictures
from labinstruct.tools.author.settings import Options
from labinstruct.tools.author.splitting import assign_splits, read_splits
from labinstruct.tools.author.stages import Stages
from labinstruct.tools.author.writer import DraftFailed

# A batch goes through all stages before the next begins, so a spending cap leaves finished tasks.
MIN_BATCH, BATCH_PER_THREAD = 50, 8
THREADS_WITHOUT_A_MODEL = 4

T = TypeVar("T")
R = TypeVar("R")


@dataclass
class Outcome:
    """What happened to each task, by its id. The field names are the keys of `--json`."""

    placed: dict[str, str] = field(default_factory=dict)
    """The split of each finished task."""
    approved: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    """A row that gives no task is listed under its location."""
    review: dict[str, list[str]] = field(default_factory=dict)
    withdrawn: list[str] = field(default_factory=list)
    """The tasks that were removed from the data folders, because no input lists them now."""
    dropped: dict[str, str] = field(default_factory=dict)
    """Leaks and duplicates. A file that is left out by its name is listed under its path."""
    rejected: list[str] = field(default_factory=list)

    @contextmanager
    def recording_failure(self, task_id: str) -> Iterator[None]:
        try:
            yield
        except DraftFailed as error:
            self.failed.setdefault(task_id, Failure.of(error).reason)


def require_own_folder(options: Options) -> None:
    out = options.out
    taken = [name for name in (*SPLITS, "drafts") if (out / name).exists()]
    if taken and not (out / FOLDER).exists():
        raise InputError(
            f"{out} already holds {', '.join(taken)}, which `labinstruct author` did not "
            "write. Choose another --out."
        )
    read_splits(out)  # report a broken splits.json before any request is paid for


class Pipeline:
    _pool: ThreadPoolExecutor

    def __init__(self, options: Options, held_out: HeldOut) -> None:
        self._options, self._held_out, self._out = options, held_out, options.out
        self._threads = options.model.concurrency if options.model else THREADS_WITHOUT_A_MODEL
        self._models: Models | None = None
        self._outcome = Outcome()
        self._seen = SeenBenches()
        self._titles: dict[str, list[str]] = defaultdict(list)
        # Each draft with its outdated files. `Stages` is not kept, as its frames use much memory.
        self._finished: list[tuple[Draft, list[str]]] = []

    def run(self, inputs: Inputs) -> Outcome:
        self._outcome.failed |= inputs.bad_rows
        self._outcome.dropped |= inputs.held_out
        if settings := self._options.model:
            settings.check()
        with locked(self._out), ExitStack() as stack:
            if settings:
                opened = open_models(settings, self._out, self._options.attempts)
                self._models = stack.enter_context(opened)
            try:
                self._draft_all(inputs.tasks)
            except RunStopped:  # at the spending limit, the finished tasks are still usable
                self._publish(withdraw_unlisted=False)
                raise
            # A bad row has no id, so its task cannot be told from one that was removed.
            self._publish(withdraw_unlisted=not inputs.bad_rows)
        self._outcome.rejected.sort()
        return self._outcome

    def _draft_all(self, inputs: Sequence[TaskInput]) -> None:
        benches = (Draft(Provenance.of(self._out, each)) for each in inputs if each.is_bench)
        if self._models and self._models.painter and any(map(_needs_picture, benches)):
            self._models.painter.prepare()
        size = max(MIN_BATCH, BATCH_PER_THREAD * self._threads)
        with thread_pool(self._threads, self._models) as self._pool:
            for start in range(0, len(inputs), size):
                batch = inputs[start : start + size]
                label = f"Tasks {start + 1:,} to {start + len(batch):,} of {len(inputs):,}"
                while batch:  # the second pass drafts the proposed procedures
                    batch = self._draft_batch(batch, label)

    def _draft_batch(self, inputs: Sequence[TaskInput], label: str) -> list[TaskInput]:
        """Return the procedures that were proposed for the batch's first frames."""
        drafts = [Draft(Provenance.of(self._out, task_input)) for task_input in inputs]
        self._outcome.dropped |= {d.input.id: why for d in drafts if (why := d.why_dropped())}
        batch = [Stages(draft, self._options, self._models) for draft in drafts]

        self._invent([each for each in self._active(batch) if each.draft.input.is_bench], label)
        self._map(self._first_frame, self._active(batch), f"{label}: first frames")
        own_photos = [each.draft for each in self._active(batch) if not each.draft.input.parent]
        self._drop(own_photos, self._held_out.leaks(own_photos))
        proposed = self._map(self._draft, self._active(batch), f"{label}: drafting")
        return [task_input for each in proposed for task_input in each]

    def _invent(self, batch: Sequence[Stages], label: str) -> None:
        """The benches of one discipline are invented in turn, so that each can avoid the others."""
        benches: dict[str, Bench] = {}

        def invent_in_turn(discipline: str) -> None:
            for stages in (each for each in batch if each.draft.input.discipline == discipline):
                with self._outcome.recording_failure(id_ := stages.draft.input.id):
                    benches[id_] = stages.invent_bench(self._titles[discipline])
                    self._titles[discipline].append(benches[id_].title)

        disciplines = sorted({each.draft.input.discipline for each in batch})
        self._map(invent_in_turn, disciplines, f"{label}: inventing")
        for draft in (each.draft for each in self._active(batch)):
            id_ = draft.input.id
            if _needs_picture(draft) and (other := self._seen.repeated_by(benches[id_])):
                self._drop([draft], {id_: f"It is described in nearly the same words as {other}."})
            else:
                self._seen.add(id_, benches[id_])

    def _first_frame(self, stages: Stages) -> None:
        with self._outcome.recording_failure(stages.draft.input.id):
            stages.write_first_frame()
            stages.draft.provenance.save()  # the row may have changed, even if no file does

    def _draft(self, stages: Stages) -> list[TaskInput]:
        """Draft one task, and return the procedures that were proposed for its first frame."""
        draft = stages.draft
        with self._outcome.recording_failure(draft.input.id):
            if draft.is_rejected:
                self._outcome.rejected.append(draft.input.id)
                return draft.proposed()
            stages.write_task()
            self._finished.append((draft, stages.outdated))
            with self._outcome.recording_failure(draft.input.id):
                stages.judge_reference()
            stages.release_frames()
            stages.propose()
            return draft.proposed()
        return []

    def _map(self, work: Callable[[T], R], items: Sequence[T], description: str) -> list[R]:
        futures = [self._pool.submit(work, item) for item in items]
        for future in track(as_completed(futures), description, len(futures)):
            future.result()  # an error that stops everything is raised at once
        return [future.result() for future in futures]

    def _active(self, batch: Iterable[Stages]) -> list[Stages]:
        ended = self._outcome.failed.keys() | self._outcome.dropped.keys()
        return [stages for stages in batch if stages.draft.input.id not in ended]

    def _drop(self, drafts: Sequence[Draft], reasons: Mapping[str, str]) -> None:
        for draft in drafts:
            if reason := reasons.get(draft.input.id):
                draft.drop(reason)
                self._outcome.dropped[draft.input.id] = reason

    def _is_dropped(self, draft: Draft) -> bool:
        """The tasks that were proposed for a first frame are dropped with it."""
        return bool({draft.input.id, draft.input.parent} & self._outcome.dropped.keys())

    def _publish(self, withdraw_unlisted: bool) -> None:
        outcome = self._outcome
        outdated = {draft.input.id: names for draft, names in self._finished}
        drafts = sorted((draft for draft, _ in self._finished), key=lambda draft: draft.input.id)
        self._drop(drafts, repeated_pictures([draft for draft in drafts if draft.input.is_bench]))
        own_photos = [draft for draft in drafts if not draft.input.parent]
        self._drop(own_photos, self._held_out.from_leaking_recordings(own_photos))
        drafts = [draft for draft in drafts if not self._is_dropped(draft)]
        splits, crossing = assign_splits(self._out, as_split(drafts), self._options.dev_share)
        for draft in drafts:
            with outcome.recording_failure(id_ := draft.input.id):
                if id_ in crossing:
                    raise DraftFailed(crossing[id_])
                publish(draft, splits[id_])
                outcome.placed[id_] = splits[id_]
                if draft.is_approved:
                    outcome.approved.append(id_)
                elif notes := [*map(_outdated_note, outdated[id_]), *draft.review_notes()]:
                    outcome.review[id_] = notes
        self._withdraw(withdraw_unlisted)

    def _withdraw(self, unlisted_too: bool) -> None:
        """A failed task keeps its last published version, and so do the tasks proposed from it."""
        outcome = self._outcome
        listed = {*outcome.placed, *outcome.failed, *outcome.rejected, *outcome.dropped}
        for draft in map(Draft, Provenance.all_in(self._out)):
            id_, parent = draft.input.id, draft.input.parent
            is_gone = unlisted_too and id_ not in listed and parent not in outcome.failed
            if is_gone:
                draft.provenance.record.listed = False
                draft.provenance.save()
            if not split_of(draft):
                continue
            names = (draft.input.file, draft.input.source, draft.input.url)
            with outcome.recording_failure(id_):
                if self._is_dropped(draft) or why_held_out(*names):
                    withdraw(draft)
                elif is_gone:
                    withdraw(draft)
                    outcome.withdrawn.append(id_)


def _needs_picture(draft: Draft) -> bool:
    return not ((draft.folder / FIRST_FRAME).exists() or draft.why_dropped())


def _outdated_note(name: str) -> str:
    return f"{name} was edited, so it was kept, although its inputs have changed."
