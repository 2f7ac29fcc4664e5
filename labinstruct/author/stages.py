"""From a brief to a finished draft. Each stage names what it follows from, and is redone if
that changes."""

import io
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from labinstruct.author import drafting
from labinstruct.author.briefs import MAX_CUT_SECONDS
from labinstruct.author.draft import (
    CHECKLIST,
    CLIP,
    FIRST_FRAME,
    INSTRUCTION,
    PROPOSALS,
    REFERENCE,
    SPEC,
    Draft,
    own_fault,
)
from labinstruct.author.writer import DraftFailed, Writer
from labinstruct.files import digest, json_bytes, sampled_digest
from labinstruct.reward.evaluator import Evaluator
from labinstruct.reward.verdict_files import FORMAT, results_of
from labinstruct.reward.verdicts import Failure, JudgeError
from labinstruct.video.cutting import cut_clip, duration, first_frame
from labinstruct.video.decoding import VideoError
from labinstruct.video.pictures import read_photo
from labinstruct.video.sampling import Frames, sample, shrunk


@dataclass
class Stages:
    draft: Draft
    writer: Writer
    evaluator: Evaluator
    outdated: list[str] = field(default_factory=list)
    """The files that a person edited, and whose inputs have changed."""

    def write_task(self) -> None:
        draft, writer, brief = self.draft, self.writer, self.draft.brief
        if brief.has_clip:
            self._make(CLIP, [sampled_digest(brief.file), brief.cut], self._cut)
            self._make(FIRST_FRAME, [self._clip], lambda: first_frame(draft.folder / CLIP))
        else:
            photo = draft.folder.parent / brief.parent / FIRST_FRAME if brief.parent else brief.file
            self._make(FIRST_FRAME, [sampled_digest(photo)], lambda: _as_jpeg(photo))

        told = brief.model_dump_json(include={"level", "discipline", "note", "instruction"})
        self._make(SPEC, [self._clip, self._photo, told], self._spec)
        spec = draft.spec()

        if brief.instruction:
            self._make(INSTRUCTION, [brief.instruction], lambda: brief.instruction)
        else:
            self._make(
                INSTRUCTION, [spec.model_dump_json()], lambda: drafting.instruction(writer, spec)
            )
        asked = draft.instruction(), spec.split
        self._make(CHECKLIST, [*map(str, asked)], lambda: drafting.checklist(writer, *asked))
        draft.checklist()

    def judge_reference(self) -> None:
        if self.draft.brief.has_clip:
            items = [item.model_dump_json() for item in self.draft.task().checklist]
            self._make(REFERENCE, [self._clip, *items], self._verdicts)

    def propose(self, count: int) -> None:
        spec = self.draft.spec()
        self._make(
            PROPOSALS,
            [self._photo, spec.scene.model_dump_json(), count],
            lambda: drafting.proposals(self.writer, spec, self._small_photo(), count),
        )

    def _make(self, name: str, inputs: list[Any], produce: Callable[[], Any]) -> None:
        ledger, path = self.draft.ledger, self.draft.folder / name
        fingerprint = digest(*map(str, inputs))
        try:
            ledger.make(path, fingerprint, lambda: _as_bytes(produce()))
        except (DraftFailed, JudgeError, VideoError) as error:
            raise DraftFailed(f"{name}: {error}") from None
        if ledger.is_outdated(path, fingerprint):
            self.outdated.append(name)

    def _cut(self) -> bytes:
        brief = self.draft.brief
        start, end = brief.cut or (0, duration(brief.file) or MAX_CUT_SECONDS)
        with TemporaryDirectory() as folder:
            cut_clip(brief.file, start, end, clip := Path(folder, CLIP))
            return clip.read_bytes()

    def _spec(self) -> dict[str, Any]:
        frames = self._frames.jpegs if self.draft.brief.has_clip else ()
        return drafting.spec(self.writer, self.draft.brief, self._small_photo(), frames)

    def _verdicts(self) -> dict[str, Any]:
        answers = self.evaluator.submit(self.draft.task(), self._frames).result()
        if isinstance(answers, Failure):
            raise DraftFailed(answers.reason)
        judge = self.evaluator.identity.model_dump()
        return {"format": FORMAT, "qa_results": results_of(answers), "judge": judge}

    def _small_photo(self) -> bytes:
        return shrunk(Frames((_as_jpeg(self.draft.folder / FIRST_FRAME),), 0)).jpegs[0]

    @cached_property
    def _frames(self) -> Frames:
        return shrunk(sample(self.draft.folder / CLIP))

    @cached_property
    def _clip(self) -> str:
        return sampled_digest(self.draft.folder / CLIP) if self.draft.brief.has_clip else ""

    @cached_property
    def _photo(self) -> str:
        with own_fault():  # a person may have replaced it
            return digest(read_photo(self.draft.folder / FIRST_FRAME).tobytes())


def _as_jpeg(photo: Path) -> bytes:
    """Upright, and without the place and time that a camera writes into it."""
    with own_fault():
        read_photo(photo).save(file := io.BytesIO(), "JPEG", quality=95, subsampling=0)
    return file.getvalue()


def _as_bytes(content: bytes | str | dict[str, Any]) -> bytes:
    if isinstance(content, str):
        return f"{content}\n".encode(errors="replace")
    return content if isinstance(content, bytes) else json_bytes(content)
