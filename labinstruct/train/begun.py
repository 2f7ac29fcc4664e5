"""A begun run keeps what it was begun with, wherever its recipe leaves the choice to a default."""

from labinstruct.models.settings import GenerationSettings
from labinstruct.runs.folder import JUDGES, RunRecord
from labinstruct.train.config import Recipe

KEPT_BY_JUDGES = ("prompt_file", "response_format")


def as_begun(recipe: Recipe, record: RunRecord | None) -> Recipe:
    tables = {}
    for name in JUDGES:
        table, stored = getattr(recipe, name), getattr(record and record.recipe, name, None)
        if table and stored:
            unset = (key for key in KEPT_BY_JUDGES if key not in table.model_fields_set)
            tables[name] = table.model_copy(update={key: stored[key] for key in unset})
    return recipe.model_copy(update=tables)


def begun_guidance(record: RunRecord | None, table: str) -> GenerationSettings | None:
    if not (stored := getattr(record and record.recipe, table, None)):
        return None
    return GenerationSettings(**{key: stored.get(key) for key in ("guidance", "negative_prompt")})
