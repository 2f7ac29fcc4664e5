"""Draft many tasks at once, and keep the data folders in step with the drafts."""

from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from labinstruct.author.briefs import Brief
from labinstruct.author.draft import Draft
from labinstruct.author.ledger import FOLDER, Ledger
from labinstruct.author.publishing import SPLITS, origin_keys, publish, split_of, withdraw
from labinstruct.author.splitting import place, read_places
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
    """Each is by task."""

    placed: dict[str, str] = field(default_factory=dict)
    approved: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    review: dict[str, list[str]] = field(default_factory=dict)
    withdrawn: list[str] = field(default_factory=list)

    @contextmanager
    def noting_failure(self, task_id: str) -> Iterator[None]:
        try:
            yield
        except DraftFailed as error:
            self.failed.setdefault(task_id, Failure.of(error).reason)


@dataclass
class Workshop:
    out: Path
    settings: JudgeSettings
    attempts: int
    proposals: int
    dev_share: float
    outcome: Outcome = field(default_factory=Outcome)
    _finished: list[tuple[Draft, list[str]]] = field(default_factory=list)
    """With their outdated files. Their stages hold frames, and are let go."""

    def run(self, briefs: Sequence[Brief]) -> Outcome:
        taken = [name for name in (*SPLITS, "drafts") if (self.out / name).exists()]
        if taken and not (self.out / FOLDER).exists():
            raise InputError(f"{self.out} already holds {', '.join(taken)}. Choose another --out.")
        read_places(self.out)
        self.settings.check()
        judge = self.settings.open()
        with _locked(self.out), self.settings.evaluator(judge, self.out) as evaluator:
            try:
                self._draft_all(briefs, evaluator)
            except RunStopped:  # the cap: what was paid for can be used
                self._publish()
                raise
            self._publish()
            self._withdraw_the_rest()
        return self.outcome

    def _draft_all(self, briefs: Sequence[Brief], evaluator: Evaluator) -> None:
        writer = Writer(self.settings, self.out, evaluator.meter, self.attempts)
        pool = ThreadPoolExecutor(self.settings.concurrency)
        try:
            while briefs:  # the second time, those that were proposed
                drafts = (Draft(Ledger.of(self.out, brief)) for brief in briefs)
                work = [pool.submit(self._draft, Stages(d, writer, evaluator)) for d in drafts]
                done = track(as_completed(work), "Drafting", len(work))
                briefs = [brief for future in done for brief in future.result()]
        finally:
            evaluator.meter.stop(CancelledError())
            pool.shutdown(cancel_futures=True)

    def _draft(self, stages: Stages) -> list[Brief]:
        """Returns the procedures proposed for its bench."""
        brief = stages.draft.brief
        with self.outcome.noting_failure(brief.id):
            stages.write_task()
            self._finished.append((stages.draft, stages.outdated))
            with self.outcome.noting_failure(brief.id):
                stages.judge_reference()
            if self.proposals and not brief.parent:
                stages.propose(self.proposals)
            return stages.draft.proposed()
        return []

    def _publish(self) -> None:
        finished = []
        for draft, outdated in sorted(self._finished, key=lambda each: each[0].brief.id):
            with self.outcome.noting_failure(draft.brief.id):  # it may be half edited now
                task = replace(draft.task(), spec=origin_keys(draft))
                finished.append((draft, outdated, task))
        places = place(self.out, [task for *_, task in finished], self.dev_share)
        for draft, outdated, task in finished:
            with self.outcome.noting_failure(task.id):
                publish(draft, places[source_of(task)])
                self.outcome.placed[task.id] = places[source_of(task)]
                if draft.is_approved:
                    self.outcome.approved.append(task.id)
                elif doubts := [*map(_outdated, outdated), *draft.doubts()]:
                    self.outcome.review[task.id] = doubts

    def _withdraw_the_rest(self) -> None:
        """A task that failed stays as it last was, and so do those proposed for its bench."""
        outcome = self.outcome
        for draft in map(Draft, Ledger.all_in(self.out)):
            id_, parent = draft.brief.id, draft.brief.parent
            is_wanted = id_ in outcome.placed or id_ in outcome.failed or parent in outcome.failed
            if split_of(draft) and not is_wanted:
                with outcome.noting_failure(id_):
                    withdraw(draft)
                    outcome.withdrawn.append(id_)


def approve(out: Path, task_ids: Sequence[str]) -> None:
    """Record that a person has checked these tasks, as their drafts now stand."""
    drafts = {draft.brief.id.casefold(): draft for draft in map(Draft, Ledger.all_in(out))}
    places = {key: split for key, draft in drafts.items() if (split := split_of(draft))}
    keys = {Path(id_).name.casefold(): id_ for id_ in task_ids}  # a shell completes whole paths
    if unknown := [id_ for key, id_ in keys.items() if key not in places]:
        raise InputError(
            f"{out} has no finished task {short_list(unknown)}. Name folders of {out / 'drafts'}."
        )
    with _locked(out):
        for key in keys:
            draft = drafts[key]
            try:
                draft.ledger.entries.approved = draft.fingerprint()
                publish(draft, places[key])
            except DraftFailed as error:
                raise InputError(str(error)) from None
            draft.ledger.save()


def _locked(out: Path) -> AbstractContextManager[None]:
    return sole_use(out / FOLDER / ".lock", f"Another process is writing in {out}. Let it finish.")


def _outdated(name: str) -> str:
    return f"{name} was edited, and is kept although what it follows from has changed."
