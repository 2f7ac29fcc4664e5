"""The stages of one task. Each writes one file, and runs again only when its inputs change."""

import io
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from labinstruct.author.draft import (
    CHECKLIST,
    CLIP,
    FIRST_FRAME,
    INSTRUCTION,
    PROPOSALS,
    REFERENCE,
    SPEC,
    Draft,
    failing_this_task_only,
)
from labinstruct.author.model_requests import (
    request_checklist,
    request_instruction,
    request_proposals,
    request_spec,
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
    """The files that the user edited, and whose inputs have changed since."""

    def write_task(self) -> None:
        draft, writer, task_input = self.draft, self.writer, self.draft.input
        if task_input.has_clip:
            self._make(CLIP, [sampled_digest(task_input.file), task_input.cut], self._cut)
            self._make(FIRST_FRAME, [self._clip_digest], lambda: first_frame(draft.folder / CLIP))
        else:
            photo = task_input.file
            if task_input.parent:
                photo = draft.folder.parent / task_input.parent / FIRST_FRAME
            self._make(FIRST_FRAME, [sampled_digest(photo)], lambda: _as_jpeg(photo))

        user_fields = task_input.model_dump_json(
            include={"level", "discipline", "note", "instruction"}
        )
        self._make(SPEC, [self._clip_digest, self._photo_digest, user_fields], self._spec)
        spec = draft.spec()

        if task_input.instruction:
            self._make(INSTRUCTION, [task_input.instruction], lambda: task_input.instruction)
        else:
            self._make(
                INSTRUCTION, [spec.model_dump_json()], lambda: request_instruction(writer, spec)
            )
        text, level = draft.instruction(), spec.split
        self._make(CHECKLIST, [text, level], lambda: request_checklist(writer, text, level))
        draft.checklist()  # fail now if the user's edit cannot be read

    def judge_reference(self) -> None:
        if self.draft.input.has_clip:
            items = [item.model_dump_json() for item in self.draft.task().checklist]
            self._make(REFERENCE, [self._clip_digest, *items], self._verdicts)

    def propose(self, count: int) -> None:
        spec = self.draft.spec()
        self._make(
            PROPOSALS,
            [self._photo_digest, spec.scene.model_dump_json(), count],
            lambda: request_proposals(self.writer, spec, self._small_photo(), count),
        )

    def _make(self, name: str, inputs: list[Any], produce: Callable[[], Any]) -> None:
        provenance, path = self.draft.provenance, self.draft.folder / name
        fingerprint = digest(*map(str, inputs))
        try:
            provenance.make(path, fingerprint, lambda: _as_bytes(produce()))
        except (DraftFailed, JudgeError, VideoError) as error:
            raise DraftFailed(f"{name}: {error}") from None
        if provenance.is_outdated(path, fingerprint):
            self.outdated.append(name)

    def _cut(self) -> bytes:
        task_input = self.draft.input
        start, end = task_input.cut or (0, duration(task_input.file))
        with TemporaryDirectory() as folder:
            cut_clip(task_input.file, start, end, clip := Path(folder, CLIP))
            return clip.read_bytes()

    def _spec(self) -> dict[str, Any]:
        frames = self._frames.jpegs if self.draft.input.has_clip else ()
        return request_spec(self.writer, self.draft.input, self._small_photo(), frames)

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
    def _clip_digest(self) -> str:
        return sampled_digest(self.draft.folder / CLIP) if self.draft.input.has_clip else ""

    @cached_property
    def _photo_digest(self) -> str:
        with failing_this_task_only():  # the user may have replaced it
            return digest(read_photo(self.draft.folder / FIRST_FRAME).tobytes())


def _as_jpeg(photo: Path) -> bytes:
    """The photo turned upright, and without the camera's metadata, such as location and time."""
    with failing_this_task_only():
        read_photo(photo).save(file := io.BytesIO(), "JPEG", quality=95, subsampling=0)
    return file.getvalue()


def _as_bytes(content: bytes | str | dict[str, Any]) -> bytes:
    if isinstance(content, str):
        return f"{content}\n".encode(errors="replace")
    return content if isinstance(content, bytes) else json_bytes(content)
