"""Estimate the requests and tokens of `author`, without sending or writing anything."""

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from labinstruct.data.coverage import BENCHMARK_SIZE
from labinstruct.data.task import Dimension, Importance, Item, Level, Task
from labinstruct.errors import InputError
from labinstruct.estimate import Printout
from labinstruct.estimate.judge_cost import LEFT_OUT, JudgeCost
from labinstruct.llm.usage import Limits, Usage, estimate
from labinstruct.reward.judges.settings import JudgeSettings
from labinstruct.tools.author import prompts
from labinstruct.tools.author.benches import MAX_TITLES_SHOWN
from labinstruct.tools.author.documents import level_by_length
from labinstruct.tools.author.draft import (
    BENCH,
    CHECKLIST,
    CLIP,
    FIRST_FRAME,
    INSTRUCTION,
    PROPOSALS,
    REFERENCE,
    SPEC,
    Draft,
)
from labinstruct.tools.author.inputs import Inputs, TaskInput
from labinstruct.tools.author.model_requests import checklist_prompt
from labinstruct.tools.author.provenance import Provenance
from labinstruct.tools.author.recordings import WINDOW_SECONDS
from labinstruct.tools.author.screening import HeldOut
from labinstruct.tools.author.settings import Options
from labinstruct.tools.author.stages import Stages, fingerprint_of
from labinstruct.tools.author.writer import DraftFailed
from labinstruct.video.pictures import read_photo
from labinstruct.video.sampling import frame_count

CUTS = "cuts"
ORDER = (BENCH, CLIP, FIRST_FRAME, SPEC, INSTRUCTION, CHECKLIST, REFERENCE, PROPOSALS)
FRAME_SIZE = (864, 480)
# The assumed lengths of what the model writes, in tokens.
SPEC_TOKENS = {Level.L1: 700, Level.L2: 1200}
INSTRUCTION_TOKENS, ITEM_TOKENS = 220, 85
BENCH_TOKENS, TITLE_TOKENS, CHECK_TOKENS, PROPOSAL_TOKENS, STEPS_TOKENS = 200, 8, 60, 70, 200
TYPICAL_ITEM = Item(
    qa_id="q01",
    dimension=Dimension.ACTION_FIDELITY,
    importance=Importance.CRITICAL,
    question="Does the gloved hand lift the glass beaker from the bench, and then tilt it over the "
    "opening of the flask?",
)


class RemainingWork:
    """The tasks that `author` has yet to finish, and the model's cost by stage."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.cost = JudgeCost(options.model, options.out) if options.model else None
        self.tasks = self.finished = 0
        self.failed: dict[str, str] = {}
        self.dropped: dict[str, str] = {}

    def add_inputs(self, inputs: Inputs, held_out: HeldOut) -> None:
        self.failed |= inputs.bad_rows
        drafts = [Draft(Provenance.of(self.options.out, each)) for each in inputs.tasks]
        self.dropped |= inputs.held_out | held_out.leaks(list(filter(self._is_readable, drafts)))
        for draft in drafts:
            self._add_draft(draft)

    def add_recording(self, seconds: float) -> None:
        windows = math.ceil(seconds / WINDOW_SECONDS)
        if self.cost:
            frames = round(seconds / windows)
            request = _request(self.cost.judge, prompts.STEPS, 0, STEPS_TOKENS, frames)
            self.cost.parts[CUTS] += request * windows

    def describe(self) -> Printout:
        model, parts = (self.cost.judge, self.cost.parts) if self.cost else (Limits(), {})
        stages = {name: parts[name] for name in (CUTS, *ORDER) if name in parts}

        def record(usage: Usage) -> dict[str, Any]:
            return model.to_record(usage) | {"images": usage.images}

        document = {
            "tasks": self.tasks,
            "finished": self.finished,
            "failed": self.failed,
            "dropped": self.dropped,
            **record(sum(stages.values(), Usage())),
            "stages": {name: record(usage) for name, usage in stages.items()},
        }
        lines = []
        if self.tasks:
            lines.append(f"Tasks: {self.tasks:,}, of which {self.finished:,} are finished.")
        if not self.cost:
            return Printout(document, [*lines, "No model is used."])
        lines += [f"  {name}: {model.describe(usage)}" for name, usage in stages.items()]
        lines += [
            f"Still to do: {self.cost.describe()}.",
            f"{LEFT_OUT} It counts no refused pictures, and does not subtract cached replies.",
        ]
        return Printout(document, lines + self.cost.notes_on_cap())

    def _is_readable(self, draft: Draft) -> bool:
        if draft.input.has_clip or draft.input.synthetic:
            return True
        try:
            read_photo(draft.input.file, at_least=1)
        except InputError as error:
            self.failed[draft.input.id] = str(error)
        return draft.input.id not in self.failed

    def _add_draft(self, draft: Draft) -> None:
        task_input = draft.input
        if reason := draft.why_dropped():
            self.dropped[task_input.id] = reason
        if task_input.id in self.dropped or task_input.id in self.failed:
            return
        try:
            pending = [] if draft.is_rejected else _DryStages(draft, self.options, None).pending()
            proposed = draft.proposed()
        except DraftFailed as error:
            self.failed[task_input.id] = str(error)
            return
        if not draft.is_rejected:
            self._add_task(task_input, pending)
        if PROPOSALS in pending and (count := self.options.proposals_for(task_input)):
            for number in range(count):
                level = list(Level)[number % 2]
                self._add_task(task_input.proposed("", level, ""), ORDER)
        else:
            for each in proposed:
                self._add_draft(Draft(Provenance.of(self.options.out, each)))

    def _add_task(self, task_input: TaskInput, pending: Sequence[str]) -> None:
        self.tasks += 1
        self.finished += not pending
        if pending and self.cost:
            for name, usage in _requests(task_input, self.options, self.cost):
                if name in pending:
                    self.cost.parts[name] += usage


class _Pending(Exception):
    """A stage has work to do."""


class _DryStages(Stages):
    """Goes through the stages up to the first one that has work to do."""

    def pending(self) -> Sequence[str]:
        """That stage and all later ones, whose inputs it may change."""
        try:
            if self.draft.input.is_bench:
                self.invent_bench([])
            self.write_first_frame()
            self.write_task()
            self.judge_reference()
            self.propose()
        except _Pending as stage:
            return ORDER[ORDER.index(str(stage)) :]
        return ()

    def _make(self, name: str, inputs: list[Any], produce: Callable[[], Any]) -> None:
        if not self.draft.provenance.is_current(self.draft.folder / name, fingerprint_of(inputs)):
            raise _Pending(name)


def _requests(
    task_input: TaskInput, options: Options, cost: JudgeCost
) -> Iterator[tuple[str, Usage]]:
    """Every request of a new task, with the file that it is for."""
    seconds = task_input.seconds if task_input.has_clip else 0
    level = task_input.level or level_by_length(seconds)
    model, frames, official = cost.judge, frame_count(seconds), options.prompts
    tasks, items = BENCHMARK_SIZE[level]
    questions, spec = round(items / tasks), SPEC_TOKENS[level]

    if task_input.is_bench:
        yield BENCH, _request(model, prompts.BENCH, MAX_TITLES_SHOWN * TITLE_TOKENS, BENCH_TOKENS)
        check = _request(model, prompts.PICTURE_CHECK, BENCH_TOKENS // 2, CHECK_TOKENS, 1)
        yield FIRST_FRAME, check + Usage(images=1)
    if not task_input.checklist:
        if official and frames:
            prompt = official.spec(task_input, level)
            yield SPEC, _request(model, prompt, 0, spec + INSTRUCTION_TOKENS, frames)
        else:
            yield SPEC, _request(model, prompts.SPEC + prompts.FROM_CLIP, 0, spec, 1 + frames)
            if not task_input.instruction:
                yield INSTRUCTION, _request(model, prompts.INSTRUCTION, spec, INSTRUCTION_TOKENS)
        prompt = checklist_prompt("", level, official)
        yield CHECKLIST, _request(model, prompt, INSTRUCTION_TOKENS, questions * ITEM_TOKENS)
    if frames:
        given = task_input.checklist.checklist if task_input.checklist else ()
        task = Task(task_input.id, level, "", given or (TYPICAL_ITEM,) * questions, Path())
        yield REFERENCE, cost.of_video(task, frames, FRAME_SIZE) * model.votes
    if count := options.proposals_for(task_input):
        yield PROPOSALS, _request(model, prompts.PROPOSALS, spec // 2, count * PROPOSAL_TOKENS, 1)


def _request(model: JudgeSettings, prompt: str, quoted: int, reply: int, frames: int = 0) -> Usage:
    """`quoted` is the number of tokens that the prompt takes from earlier stages."""
    usage = estimate(prompts.ROLE + prompt, reply, frames, FRAME_SIZE, model.detail == "low")
    return usage + Usage(input_tokens=quoted)
