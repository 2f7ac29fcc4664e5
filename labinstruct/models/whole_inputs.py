"""Find the inputs that a model would cut, ignore or misread, without loading its weights."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from labinstruct.caveats import Caveat, overruled
from labinstruct.data.folder import short_list
from labinstruct.data.task import Task
from labinstruct.errors import InputError
from labinstruct.models.hub import file_of, is_folder
from labinstruct.models.labels import has_usual_negative_prompt
from labinstruct.models.settings import TEXT_TOKENS, GenerationSettings, flag_or_key

if TYPE_CHECKING:
    from labinstruct.models.registry import Model

ADDED_TOKENS = 2  # a built-in family's tokenizer marks the start and the end


class Fault(NamedTuple):
    refusal: str
    mark: str
    """What is said instead of work that was begun with this fault."""


def require_whole(
    model: Model, tasks: Sequence[Task], settings: GenerationSettings, prefix: str = "--"
) -> None:
    """`settings` are completed. Errors put `prefix` before a key."""
    if not model.cuts_inputs and (fault := next(_faults(model, tasks, settings, prefix), None)):
        raise InputError(fault.refusal)


def marks_of_cuts(
    model: Model, tasks: Sequence[Task], settings: GenerationSettings
) -> list[Caveat]:
    """Mark work that goes on as it was begun, although it would now be refused."""
    if not model.cuts_inputs:
        return []
    marks = [fault.mark for fault in _faults(model, tasks, settings, "")]
    if model.crops_a_photo(tasks, settings):
        marks.append("Photos were cropped to the video's size.")
    return [overruled(mark) for mark in marks]


def _faults(
    model: Model, tasks: Sequence[Task], settings: GenerationSettings, prefix: str
) -> Iterator[Fault]:
    spec, limit = model.spec, model.spec.max_tokens or settings.text_tokens or TEXT_TOKENS
    if spec.json_captions and (plain := [t.id for t in tasks if not _is_json(t.instruction)]):
        yield Fault(
            f"{model.name} was trained on JSON captions, but {len(plain):,} instruction(s) are not "
            f"a JSON object: {short_list(plain)}. Rewrite them as docs/models.md describes.",
            "This model expects JSON captions, and was given plain text.",
        )
    if spec.json_captions and settings.negative_prompt == "":
        yield Fault(
            f"{flag_or_key(prefix, 'negative_prompt')} is empty, but this model then uses its "
            "vendor's. Leave it out, or give a text.",
            "The vendor's negative prompt was used in place of none.",
        )
    is_settable = not (spec.max_tokens or "text_tokens" in spec.fixed)
    more = f", or raise {flag_or_key(prefix, 'text_tokens')}" if is_settable else ""
    counts = {task.id: _tokens_over(model, task.instruction, limit) for task in tasks}
    if long := [id_ for id_, count in counts.items() if count]:
        yield Fault(
            f"The text encoder reads {limit:,} tokens, but {len(long):,} instruction(s) have more, "
            f"up to {max(counts.values()):,}: {short_list(long)}. Shorten them{more}.",
            "The model did not see the end of some instructions.",
        )
    is_own = not has_usual_negative_prompt(settings, model.defaults, spec)
    negative = (settings.negative_prompt or "") if is_own and settings.guidance != 1 else ""
    if count := _tokens_over(model, negative, limit):
        yield Fault(
            f"The text encoder reads {limit:,} tokens, but the negative prompt has {count:,}. "
            f"Shorten it{more}.",
            "The model did not see the end of the negative prompt.",
        )
    if (settings.guidance or 0) < spec.min_guidance:
        yield Fault(
            f"{flag_or_key(prefix, 'guidance')} is {settings.guidance:g}, which this model would "
            f"treat as {spec.min_guidance:g}. Use {spec.min_guidance:g} or more.",
            f"The model treated its guidance as {spec.min_guidance:g}.",
        )


def _is_json(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except (ValueError, RecursionError):
        return False


def _tokens_over(model: Model, text: str, limit: int) -> int:
    """Return the text's number of tokens if the encoder would cut it, and otherwise 0."""
    if not text or ("text_tokens" in model.spec.unused and not model.spec.max_tokens):
        return 0
    if model.is_built_in and text.isascii() and len(text) + ADDED_TOKENS <= limit:
        return 0  # a token has at least one character
    if not (tokenizer := _tokenizer(model.name, model.commit, model.spec.tokenizer, model.content)):
        return 0
    count = len(tokenizer(model.spec.clean_text(text), verbose=False).input_ids)
    return count if count > limit else 0


@lru_cache(maxsize=4)
def _tokenizer(model: str, commit: str | None, part: str, content: str | None) -> Any:
    """Return None if the model has none here. Then it cannot load, or has its own way to read."""
    from huggingface_hub import is_offline_mode
    from transformers import AutoTokenizer

    has_one = file_of(model, f"{part}/tokenizer_config.json", commit, required=False)
    try:
        return has_one and AutoTokenizer.from_pretrained(model, subfolder=part, revision=commit)
    except (ImportError, OSError, TypeError, ValueError) as error:
        if is_offline_mode() and not is_folder(model):
            return None
        raise InputError(f"The tokenizer of {model} cannot be loaded: {error}") from error
