"""Warn about settings that are legal but likely to waste a run, without loading weights."""

import math
from collections.abc import Sequence

from transformers import AutoTokenizer

from labinstruct.data.folder import short_list, spread
from labinstruct.data.task import Task
from labinstruct.models.registry import Model
from labinstruct.models.settings import GenerationSettings

# Sides are rounded down to a multiple, which removes up to this share of the area.
AREA_SLACK = 0.12
PHOTOS_CHECKED = 8


def video_warnings(
    model: Model, tasks: Sequence[Task], settings: GenerationSettings, what: str = "Videos"
) -> list[str]:
    warnings = (
        _unsupported_size(model, tasks, settings, what),
        _cut_instructions(model, tasks, settings),
    )
    return [warning for warning in warnings if warning]


def training_warnings(model: Model, rollout: GenerationSettings, window: range) -> list[str]:
    idle = [n for n, own in model.steps_by_transformer(rollout).items() if not {*own} & {*window}]
    return [f"{name} runs in no trained step, so it will never learn." for name in idle]


def _unsupported_size(
    model: Model, tasks: Sequence[Task], settings: GenerationSettings, what: str
) -> str | None:
    supported = list(model.spec.supported_sizes)
    if not supported:
        return None
    if model.defaults.width and model.defaults.height:  # from its generation.toml
        supported = [(model.defaults.width, model.defaults.height)]
    for task in spread(tasks, PHOTOS_CHECKED):
        params = model.params(task, settings)
        area = params.width * params.height
        if not any(math.isclose(area, math.prod(s), rel_tol=AREA_SLACK) for s in supported):
            sizes = " or ".join(f"{width} x {height}" for width, height in supported)
            return (
                f"{what} are {params.width} x {params.height}, but the model's maker supports only "
                f"{sizes}. Look at a few before you pay for more."
            )
    return None


def _cut_instructions(
    model: Model, tasks: Sequence[Task], settings: GenerationSettings
) -> str | None:
    if "text_tokens" in model.spec.unused:
        return None
    limit = model.params(tasks[0], settings).text_tokens
    # A token is at least a byte, so a short instruction needs no tokenizer.
    if not (long := [task for task in tasks if len(task.instruction.encode()) >= limit]):
        return None
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            model.name, subfolder="tokenizer", revision=model.commit
        )
    except (ImportError, OSError, TypeError, ValueError):
        return "The model's tokenizer could not be loaded, so no instruction's length was checked."
    cut = [task.id for task in long if len(tokenizer(task.instruction).input_ids) > limit]
    if not cut:
        return None
    return (
        f"The text encoder reads {limit} tokens, so the model will not see the end of "
        f"{len(cut)} instruction(s): {short_list(cut)}. Shorten them."
    )
