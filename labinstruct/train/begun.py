"""A begun run keeps what it was begun with, wherever its recipe leaves the choice to a default."""

from labinstruct.models.settings import GenerationSettings
from labinstruct.runs.folder import JUDGES, RunRecord
from labinstruct.train.config import Recipe
from labinstruct.train.objective_settings import ANY_SPEED_RATIO

KEPT_BY_JUDGES = ("prompt_file", "response_format")


def as_begun(recipe: Recipe, record: RunRecord | None) -> Recipe:
    tables = {}
    for name in JUDGES:
        table, stored = getattr(recipe, name), getattr(record and record.recipe, name, None)
        if record and table and stored:
            unset = (key for key in KEPT_BY_JUDGES if key not in table.model_fields_set)
            table = table.model_copy(update={key: stored[key] for key in unset})
            tables[name] = table.in_begun_run(record.judges.get(name), stored)
    if record and recipe.second_judge and "stop" not in recipe.alarm.model_fields_set:
        stored = record.recipe.model_dump()
        if stored.get("second_judge") and stored.get("alarm"):
            tables["alarm"] = recipe.alarm.model_copy(update={"stop": stored["alarm"]["stop"]})
    if record and record.supervised and recipe.is_supervised:
        name, table = recipe.train.objective, recipe.objective_settings
        if "max_speed_ratio" not in table.model_fields_set:  # a run without it took every clip
            limit = getattr(record.recipe, name, {}).get("max_speed_ratio", ANY_SPEED_RATIO)
            tables[name] = table.model_copy(update={"max_speed_ratio": limit})
    return recipe.model_copy(update=tables)


def begun_guidance(record: RunRecord | None, table: str) -> GenerationSettings | None:
    if not (stored := getattr(record and record.recipe, table, None)):
        return None
    return GenerationSettings(**{key: stored.get(key) for key in ("guidance", "negative_prompt")})
