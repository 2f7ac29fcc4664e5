"""The stages of one task. Each writes one file, and runs again only when its inputs change."""

import itertools
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from labinstruct import fingerprints
from labinstruct.files import digest, json_bytes, sampled_digest
from labinstruct.migrations import VERDICTS_FORMAT
from labinstruct.reward.verdict_files import results_of
from labinstruct.reward.verdicts import Failure, JudgeError
from labinstruct.seeds import derive_seed
from labinstruct.tools.author import prompts
from labinstruct.tools.author.benches import request_bench, request_picture_faults
from labinstruct.tools.author.documents import Bench, Spec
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
    failing_this_task_only,
)
from labinstruct.tools.author.model_requests import (
    checklist_prompt,
    request_checklist,
    request_instruction,
    request_official_spec,
    request_proposals,
    request_spec,
    stated_keys,
)
from labinstruct.tools.author.models import Models
from labinstruct.tools.author.provenance import Provenance
from labinstruct.tools.author.settings import Options
from labinstruct.tools.author.writer import DraftFailed
from labinstruct.video.cutting import cut_clip, duration, first_frame
from labinstruct.video.decoding import VideoError
from labinstruct.video.pictures import jpeg_of, read_photo
from labinstruct.video.sampling import Frames, sample, shrunk


@dataclass
class Stages:
    draft: Draft
    options: Options
    models: Models | None
    """None if no stage will need a model."""
    outdated: list[str] = field(default_factory=list)
    """The files that the user edited, and whose inputs have changed since."""

    def invent_bench(self, earlier_titles: Sequence[str]) -> Bench:
        """The titles are not among the inputs, or one edit would change all later benches."""
        task_input = self.draft.input
        self._make(
            BENCH,
            [task_input.level, task_input.discipline, task_input.domain],
            lambda: request_bench(self._models.writer, task_input, earlier_titles),
        )
        bench = self.draft.bench()
        self.draft.provenance.record.brief = task_input.model_copy(update={"note": bench.procedure})
        return bench

    def write_first_frame(self) -> None:
        draft, task_input = self.draft, self.draft.input
        if task_input.has_clip:
            self._make(CLIP, [*self._content_of(task_input.file), task_input.cut], self._cut)
            self._make(FIRST_FRAME, [self._clip_digest], lambda: first_frame(draft.folder / CLIP))
        elif task_input.is_bench:
            bench = draft.bench()
            self._make(FIRST_FRAME, [bench.picture, *bench.objects], lambda: self._draw(bench))
        else:
            photo = task_input.file
            if task_input.parent:
                photo = draft.folder.parent / task_input.parent / FIRST_FRAME
            self._make(FIRST_FRAME, self._content_of(photo), lambda: _as_jpeg(photo))
        _ = self._photo_digest  # a picture that cannot be read fails here, and not in the guard

    def write_task(self) -> None:
        task_input = self.draft.input
        if checklist := task_input.checklist:
            spec, items = stated_keys(task_input), checklist.model_dump(mode="json")["items"]
            self._make(SPEC, [json.dumps(spec)], lambda: spec)
            self._make(INSTRUCTION, [task_input.instruction], lambda: task_input.instruction)
            self._make(CHECKLIST, [json.dumps(items)], lambda: {"items": items})
        else:
            self._draft_task()
        self.draft.task()  # fail now if the user's edit cannot be read

    def judge_reference(self) -> None:
        if self.draft.input.has_clip and self.options.model:
            items = [item.model_dump_json() for item in self.draft.task().checklist]
            self._make(REFERENCE, [self._clip_digest, *items], self._verdicts)

    def release_frames(self) -> None:
        """Free the clip's frames, which would otherwise stay in memory with the whole batch."""
        vars(self).pop("_frames", None)

    def propose(self) -> None:
        if count := self.options.proposals_for(self.draft.input):
            spec = self.draft.drafted_spec()
            self._make(
                PROPOSALS,
                [self._photo_digest, spec.scene.model_dump_json(), count],
                lambda: self._proposals(spec, count),
            )

    def _draft_task(self) -> None:
        draft, task_input, official = self.draft, self.draft.input, self.options.prompts
        user_fields = task_input.model_dump_json(
            include={"level", "discipline", "note", "instruction"}
        )
        inputs = [self._clip_digest, self._photo_digest, user_fields]
        if task_input.domain:
            inputs.append(task_input.domain)
        if official and task_input.has_clip:
            inputs.append(official.fingerprint)
        self._make(SPEC, inputs, self._spec)
        spec = draft.drafted_spec()

        # What the user has approved is not drafted again, even if it was approved after an edit.
        if task_input.instruction:
            self._make(INSTRUCTION, [task_input.instruction], lambda: task_input.instruction)
        elif not self._is_approved:
            self._make(INSTRUCTION, [spec.model_dump_json()], lambda: self._instruction(spec))
        if not self._is_approved:
            inputs = [draft.instruction(), spec.split]
            prompt = checklist_prompt(draft.instruction(), spec.split, official)
            if official:
                inputs.append(official.fingerprint)
            self._make(CHECKLIST, inputs, lambda: request_checklist(self._models.writer, prompt))

    def _make(self, name: str, inputs: list[Any], produce: Callable[[], Any]) -> None:
        provenance, path = self.draft.provenance, self.draft.folder / name
        fingerprint = fingerprint_of(inputs)
        try:
            provenance.make(path, fingerprint, lambda: _as_bytes(produce()))
        except (DraftFailed, JudgeError, VideoError) as error:
            raise DraftFailed(f"{name}: {error}") from None
        if provenance.is_outdated(path, fingerprint):
            self.outdated.append(name)

    def _content_of(self, file: Path) -> list[str]:
        """All bytes count only once they change, so that no stored draft is made again."""
        record = self.draft.provenance.record
        with failing_this_task_only():
            content = fingerprints.of_file(file)
        record.first_content = record.first_content or content
        return [sampled_digest(file), *([content] if content != record.first_content else [])]

    def _cut(self) -> bytes:
        task_input = self.draft.input
        return cut_clip(task_input.file, *(task_input.cut or (0, duration(task_input.file))))

    def _draw(self, bench: Bench) -> bytes:
        """Draw until the model confirms a picture. A later run goes on with new seeds."""
        provenance, painter = self.draft.provenance, self._models.painter
        assert painter
        for _ in range(self.options.attempts):
            seed = derive_seed(0, self.draft.input.id, provenance.record.refused_pictures)
            picture = painter.draw(prompts.PICTURE.format(picture=bench.picture), seed)
            if not (faults := request_picture_faults(self._models.writer, bench, _small(picture))):
                return picture
            provenance.record.refused_pictures += 1
            provenance.save()
        raise DraftFailed(
            f"the model refused {self.options.attempts} drawn pictures. The last one: {faults} "
            f"Run the command again for new pictures, or edit {BENCH}."
        )

    def _spec(self) -> dict[str, Any]:
        writer, task_input, official = self._models.writer, self.draft.input, self.options.prompts
        frames = self._frames.jpegs if task_input.has_clip else ()
        if official and frames:
            return request_official_spec(writer, official, task_input, frames)
        return request_spec(writer, task_input, self._small_photo(), frames)

    def _instruction(self, spec: Spec) -> str:
        written = (spec.model_extra or {}).get("prompt_for_gen")
        if self.options.prompts and written:
            return str(written)
        return request_instruction(self._models.writer, spec)

    def _proposals(self, spec: Spec, count: int) -> dict[str, Any]:
        """A name stays with its procedure, so that a new one inherits no edits or decisions."""
        drafted = request_proposals(self._models.writer, spec, self._small_photo(), count)
        prefix = f"{self.draft.input.id}+"
        earlier = (each.record.brief for each in Provenance.all_in(self.options.out, prefix))
        procedures = {brief.id.removeprefix(prefix): brief.note for brief in earlier}
        names = {procedure: name for name, procedure in procedures.items()}
        unused = (name for n in itertools.count(1) if (name := f"p{n}") not in procedures)
        for proposal in drafted["proposals"]:
            proposal["name"] = names.get(proposal["procedure"]) or next(unused)
        return drafted

    def _verdicts(self) -> dict[str, Any]:
        evaluator = self._models.evaluator
        answers = evaluator.submit(self.draft.task(), self._frames).result()
        if isinstance(answers, Failure):
            raise DraftFailed(answers.reason)
        judge = evaluator.identity.model_dump()
        return {"format": VERDICTS_FORMAT, "qa_results": results_of(answers), "judge": judge}

    @property
    def _models(self) -> Models:
        assert self.models
        return self.models

    @property
    def _is_approved(self) -> bool:
        with suppress(DraftFailed):  # a broken edit is reported by the stage that reads it
            return self.draft.is_approved
        return False

    def _small_photo(self) -> bytes:
        return _small(_as_jpeg(self.draft.folder / FIRST_FRAME))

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


def fingerprint_of(inputs: list[Any]) -> str:
    return digest(*map(str, inputs))


def _as_jpeg(photo: Path) -> bytes:
    """The photo turned upright, and without the camera's metadata, such as location and time."""
    with failing_this_task_only():
        return jpeg_of(read_photo(photo))


def _small(jpeg: bytes) -> bytes:
    return shrunk(Frames((jpeg,), 0)).jpegs[0]


def _as_bytes(content: bytes | str | dict[str, Any]) -> bytes:
    if isinstance(content, str):
        return f"{content}\n".encode(errors="replace")
    return content if isinstance(content, bytes) else json_bytes(content)
