"""Copy finished drafts into the data folders train/ and dev/."""

from functools import partial
from pathlib import Path
from typing import Any

from labinstruct.data.groups import APPROVED, MODEL_LABELLED
from labinstruct.files import digest, json_bytes, sampled_digest
from labinstruct.tools.author.draft import CLIP, FIRST_FRAME, Draft
from labinstruct.tools.author.writer import DraftFailed

SPLITS = ("train", "dev")
IMPORTED = "imported"


def publish(draft: Draft, split: str) -> None:
    refuse_edited_copies(draft)
    spec, checklist, photo, clip = _paths(draft, split)
    labels = {"labels": _labels(draft)}
    contents = {photo: (draft.folder / FIRST_FRAME).read_bytes()}
    if draft.input.has_clip:
        contents[clip] = (draft.folder / CLIP).read_bytes()
    contents[checklist] = json_bytes(_checklist(draft) | labels)
    contents[spec] = json_bytes(_spec(draft) | labels)

    for other in SPLITS:  # remove before writing, so that a task is never in both splits
        for path in _paths(draft, other):
            if path not in contents:
                path.unlink(missing_ok=True)
    for path, data in contents.items():
        draft.provenance.make(path, digest(data), partial(bytes, data))


def withdraw(draft: Draft) -> None:
    """Remove the task from the data folders. Its draft is kept."""
    refuse_edited_copies(draft)
    for split in SPLITS:
        for path in _paths(draft, split):
            path.unlink(missing_ok=True)


def split_of(draft: Draft) -> str | None:
    return next((split for split in SPLITS if _paths(draft, split)[0].exists()), None)


def origin_keys(draft: Draft) -> dict[str, Any]:
    """The spec keys by which the leak guard recognises the source, even without its file.

    They also say whether the first frame was drawn.
    """
    task_input, record = draft.input, draft.provenance.record
    if task_input.file.is_file():
        record.source_digest = sampled_digest(task_input.file)
    keys = {
        "source_video_id": task_input.source,
        "source_digest": record.source_digest,
        "source_url": task_input.url,
        # An uncut file is recognised by its first frame, which is much faster.
        "source_file": str(task_input.file) if task_input.cut or task_input.url else "",
        "source_cut": task_input.cut,
        "synthetic": task_input.synthetic,
    }
    stated = {"source_stated": task_input.source_stated or task_input.synthetic}
    return {key: value for key, value in keys.items() if value} | stated


def _labels(draft: Draft) -> str:
    if draft.is_approved:
        return APPROVED
    return IMPORTED if draft.input.checklist else MODEL_LABELLED


def _spec(draft: Draft) -> dict[str, Any]:
    spec, id_ = draft.spec().model_dump(mode="json"), draft.input.id
    if not draft.input.checklist:
        actions = enumerate(spec["action_sequence"], 1)
        spec["action_sequence"] = [action | {"step": number} for number, action in actions]
    derived: dict[str, Any] = {
        "task_id": id_,
        "initial_image": f"../first_frames/{id_}.jpg",
        "prompt_for_gen": draft.instruction(),
    }
    if draft.input.extra:
        derived["extra"] = draft.input.extra
    return {"task_id": id_} | spec | derived | origin_keys(draft)


def _checklist(draft: Draft) -> dict[str, Any]:
    id_ = draft.input.id
    return draft.checklist().model_dump(mode="json") | {
        "task_id": id_,
        "task_level": draft.spec().split,
        "source_spec": f"{id_}_spec.json",
        "failed_by_reference": [answer.item.qa_id for answer in draft.failed_by_reference()],
    }


def _paths(draft: Draft, split: str) -> tuple[Path, Path, Path, Path]:
    """The paths of the spec, the checklist, the first frame and the clip."""
    folder, id_ = draft.provenance.out / split, draft.input.id
    return (
        folder / "specs" / f"{id_}_spec.json",
        folder / "checklists" / f"{id_}_qa.json",
        folder / "first_frames" / f"{id_}.jpg",
        folder / "video_clips" / f"{id_}.mp4",
    )


def refuse_edited_copies(draft: Draft) -> None:
    for path in (path for split in SPLITS for path in _paths(draft, split)):
        if draft.provenance.is_edited(path):
            raise DraftFailed(
                f"{path} was edited, so this task was not updated. Make the same edit in "
                f"{draft.folder}, and then delete the edited file."
            )
