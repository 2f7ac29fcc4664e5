"""Copy finished drafts into the data folders train/ and dev/."""

from functools import partial
from pathlib import Path
from typing import Any

from labinstruct.author.draft import CLIP, FIRST_FRAME, Draft
from labinstruct.author.writer import DraftFailed
from labinstruct.benchmark.groups import APPROVED, MODEL_LABELLED
from labinstruct.files import digest, json_bytes, sampled_digest

SPLITS = ("train", "dev")


def publish(draft: Draft, split: str) -> None:
    _refuse_edited_copies(draft)
    spec, checklist, photo, clip = _places(draft, split)
    labels = {"labels": APPROVED if draft.is_approved else MODEL_LABELLED}
    contents = {photo: (draft.folder / FIRST_FRAME).read_bytes()}
    if draft.brief.has_clip:
        contents[clip] = (draft.folder / CLIP).read_bytes()
    contents[checklist] = json_bytes(_checklist(draft) | labels)
    contents[spec] = json_bytes(_spec(draft) | labels)

    for other in SPLITS:  # first, so that a task is never in both
        for path in _places(draft, other):
            if path not in contents:
                path.unlink(missing_ok=True)
    for path, data in contents.items():
        draft.ledger.make(path, digest(data), partial(bytes, data))


def withdraw(draft: Draft) -> None:
    _refuse_edited_copies(draft)
    for split in SPLITS:
        for path in _places(draft, split):
            path.unlink(missing_ok=True)


def split_of(draft: Draft) -> str | None:
    return next((split for split in SPLITS if _places(draft, split)[0].exists()), None)


def origin_keys(draft: Draft) -> dict[str, Any]:
    """What the leak guard knows a source by, here and on a machine that lacks the video."""
    brief, entries = draft.brief, draft.ledger.entries
    if brief.file.is_file():
        entries.source_digest = sampled_digest(brief.file)
    keys = {
        "source_video_id": brief.source,
        "source_digest": entries.source_digest,
        "source_url": brief.url,
        # A file that is taken whole is known by its first frame, at far less cost.
        "source_file": str(brief.file) if brief.cut or brief.url else "",
        "source_cut": brief.cut,
    }
    return {key: value for key, value in keys.items() if value}


def _spec(draft: Draft) -> dict[str, Any]:
    spec, id_ = draft.spec().model_dump(mode="json"), draft.brief.id
    steps = [action | {"step": n} for n, action in enumerate(spec["action_sequence"], 1)]
    own = {
        "task_id": id_,
        "action_sequence": steps,
        "initial_image": f"../first_frames/{id_}.jpg",
        "prompt_for_gen": draft.instruction(),
    }
    return {"task_id": id_} | spec | own | origin_keys(draft)


def _checklist(draft: Draft) -> dict[str, Any]:
    id_ = draft.brief.id
    return draft.checklist().model_dump(mode="json") | {
        "task_id": id_,
        "task_level": draft.spec().split,
        "source_spec": f"{id_}_spec.json",
        "failed_by_reference": [answer.item.qa_id for answer in draft.failed_by_reference()],
    }


def _places(draft: Draft, split: str) -> tuple[Path, Path, Path, Path]:
    folder, id_ = draft.ledger.out / split, draft.brief.id
    return (
        folder / "specs" / f"{id_}_spec.json",
        folder / "checklists" / f"{id_}_qa.json",
        folder / "first_frames" / f"{id_}.jpg",
        folder / "video_clips" / f"{id_}.mp4",
    )


def _refuse_edited_copies(draft: Draft) -> None:
    for path in (path for split in SPLITS for path in _places(draft, split)):
        if draft.ledger.is_edited(path):
            raise DraftFailed(
                f"{path} was edited, so this task is left as it is. Make that edit in "
                f"{draft.folder}, and delete the file."
            )
