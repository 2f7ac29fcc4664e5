"""Write the reference of keys in docs/recipes.md from the settings classes and their docstrings.

make docs
"""

import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from labinstruct.models.settings import FrameCounts, GenerationSettings
from labinstruct.schema import repeated_table_of, table_of, type_of
from labinstruct.train.config import Recipe

PAGE = Path(__file__).with_name("recipes.md")
MARKER = "<!-- `make docs` writes the rest of this page from the code. Do not edit it here. -->"
BOUNDS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}
SEE_ALSO = {
    "judge": "This [judge](judges.md) gives the reward, and scores dev. By default, it also "
    "scores test.",
    "second_judge": "It [scores only dev](trust.md#watch-the-run).",
    "test_judge": "It [scores only test](training.md#evaluation).",
    "reward.terms": "See [the built-in terms](training.md#the-reward).",
}
VIDEO_SETTINGS = (
    "`[rollout]`, `[eval]` and `[final_eval]` each take these keys, and so does a model's "
    "`generation.toml`. A key that is not set comes from "
    "[the model's defaults](models.md#settings)."
)


def generated_page() -> str:
    """Return the page with its own introduction, and a new reference."""
    introduction, _ = PAGE.read_text("utf-8").split(MARKER)
    blocks = [
        "## Keys outside a table",
        _keys_table(Recipe),
        *_sections(Recipe),
        "## Video settings",
        VIDEO_SETTINGS,
        _keys_table(GenerationSettings),
    ]
    return introduction + "\n\n".join([MARKER, *blocks]) + "\n"


def _sections(parent: type[BaseModel], prefix: str = "") -> Iterator[str]:
    """Yield a heading, a paragraph and a table of keys for each of the parent's tables."""
    listed: dict[str, type[BaseModel]] = {}
    for key, field in parent.model_fields.items():
        table, name = table_of(field) or repeated_table_of(field), prefix + key
        if table is None or table is FrameCounts:
            continue
        has_video_settings = issubclass(table, GenerationSettings)
        source = next((each for each in listed if _has_keys_of(listed[each], table)), None)
        video_keys = GenerationSettings.model_fields if has_video_settings else {}
        sentences = [table.__doc__]
        if field.default is None:
            sentences.append("This table is optional.")
        if source and issubclass(table, listed[source]):
            sentences.append(f"It takes the keys of `[{source}]`.")
        elif source:
            keys = ", ".join(f"`{each}`" for each in table.model_fields if each not in video_keys)
            sentences.append(f"It takes these keys, which are described in `[{source}]`: {keys}.")
        if has_video_settings:
            sentences.append("It also takes the [video settings](#video-settings).")
        sentences.append(SEE_ALSO.get(name))

        yield f"## [[{name}]]" if repeated_table_of(field) else f"## [{name}]"
        yield " ".join(" ".join(filter(None, sentences)).split())
        if not source:
            listed[name] = table
            yield _keys_table(table, video_keys)
            yield from _sections(table, f"{name}.")


def _has_keys_of(earlier: type[BaseModel], table: type[BaseModel]) -> bool:
    """Say whether an earlier table has all the keys of this one, with the same defaults."""
    return all(
        key in earlier.model_fields and earlier.model_fields[key].default == field.default
        for key, field in table.model_fields.items()
    )


def _keys_table(table: type[BaseModel], left_out: Collection[str] = ()) -> str:
    rows = ["| key | type | default | meaning |", "| --- | --- | --- | --- |"]
    fields = [(key, field) for key, field in table.model_fields.items() if key not in left_out]
    for key, field in sorted(fields, key=lambda each: not each[1].is_required()):
        if table_of(field) is FrameCounts:  # one number, or one for each level
            rows.append(f"| `{key}` | int | | {_meaning(field)} |")
            rows += [_row(f"{key}.{level}", f) for level, f in FrameCounts.model_fields.items()]
        elif table_of(field) is None:
            rows.append(_row(key, field))
    return "\n".join(rows)


def _row(key: str, field: FieldInfo) -> str:
    return f"| `{key}` | {_type(field)} | {_default(field)} | {_meaning(field)} |"


def _type(field: FieldInfo) -> str:
    kind = type_of(field)
    if kind == ["true", "false"]:
        return "bool"
    if isinstance(kind, list):
        return ", ".join(f"`{choice}`" for choice in kind)
    bounds = [
        f"{sign} {getattr(constraint, name)}"
        for name, sign in BOUNDS.items()
        for constraint in field.metadata
        if hasattr(constraint, name)
    ]
    return f"{kind} {', '.join(bounds)}".strip()


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    return "" if field.default in (None, ()) else f"`{json.dumps(field.default)}`"


def _meaning(field: FieldInfo) -> str:
    return re.sub(r"\s+", " ", field.description or "").replace("|", r"\|")


if __name__ == "__main__":
    PAGE.write_text(generated_page(), "utf-8")
