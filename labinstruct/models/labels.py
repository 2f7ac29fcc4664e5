"""Say in a few words how a model's settings depart from its defaults, which are the paper's."""

import math
from typing import Any

from labinstruct.models.base import ModelSpec
from labinstruct.models.negative_prompts import Published
from labinstruct.models.settings import GenerationSettings

# Sides are rounded to a multiple, which changes the area by up to this share.
AREA_SLACK = 0.12
WORDING = {
    "fps": "{:g} fps",
    "steps": "{} steps",
    "guidance": "guidance {:g}",
    "shift": "shift {:g}",
    "solver": "{} solver",
    "text_tokens": "{} text tokens",
}


def departures(
    settings: GenerationSettings, defaults: GenerationSettings, spec: ModelSpec
) -> list[str]:
    usual = defaults.of_videos()
    changed: dict[str, Any] = {k: v for k, v in settings.of_videos().items() if v != usual.get(k)}
    labels = []
    if changed.keys() & {"width", "height"}:
        support = "" if _is_supported(settings, defaults, spec) else " (unsupported size)"
        labels.append(f"{settings.width} x {settings.height}{support}")
    if counts := changed.get("frames"):
        labels.append(f"{' and '.join(map(str, dict.fromkeys(counts.values())))} frames")
    labels += [wording.format(changed[key]) for key, wording in WORDING.items() if key in changed]
    if settings.guidance != 1 and not has_usual_negative_prompt(settings, defaults, spec):
        labels.append("own negative prompt" if settings.negative_prompt else "no negative prompt")
    return labels


def has_usual_negative_prompt(
    settings: GenerationSettings, defaults: GenerationSettings, spec: ModelSpec
) -> bool:
    """The usual one is the vendor's, wherever there is one."""
    vendors, used = spec.negative_prompt, settings.negative_prompt or ""
    if isinstance(vendors, Published):
        return vendors.matches(used)
    return used == (vendors or defaults.negative_prompt or "").strip()  # settings strip theirs too


def _is_supported(
    settings: GenerationSettings, defaults: GenerationSettings, spec: ModelSpec
) -> bool:
    areas = [defaults.area] if defaults.area else map(math.prod, spec.supported_sizes)
    is_near = (math.isclose(settings.area, area, rel_tol=AREA_SLACK) for area in areas)
    return not spec.supported_sizes or any(is_near)
