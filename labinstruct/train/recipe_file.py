"""Read a recipe from TOML and flags, and write it back as resolved."""

import os
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import tomli_w

from labinstruct.errors import InputError
from labinstruct.files import check_format, read_text, read_toml, write_text
from labinstruct.models.hub import ON_THE_HUB
from labinstruct.models.settings import FrameCounts
from labinstruct.plugins import table_of_objective, with_absolute_file
from labinstruct.reward.judges.prompt_file import BUILT_IN
from labinstruct.reward.judges.settings import SIMULATED_JUDGES
from labinstruct.runs.folder import JUDGES
from labinstruct.schema import flatten, fold, nest, plain_values, split_commas, validate
from labinstruct.train.config import FORMAT, Recipe
from labinstruct.train.objective_settings import OBJECTIVES

SHIPPED = Path(__file__).parents[1] / "recipes"
VIDEO_TABLES = ("rollout", "eval", "final_eval")
GRPO_NOISE = ("rollout.noise", "rollout.noise_level")
PATHS = (
    *(
        "data.train",
        "data.dev",
        "data.test",
        "data.clips",
        "model.frozen_lora",
        "lora.init",
        "eval.reuse_base",
        "train.audit",
    ),
    *(f"{table}.negative_prompt_file" for table in VIDEO_TABLES),
    *(f"{judge}.{key}" for judge in JUDGES for key in ("prompt_file", "cache")),
)
IMPORT_PATHS = ("model.family", "train.objective", *(f"{judge}.model" for judge in JUDGES))
FOLDERS_OR_NAMES = ("model.path", *(f"{judge}.model" for judge in JUDGES))


def recipe_text(path: Path) -> str:
    """Return a file's text, or that of the shipped recipe with this name."""
    if path.is_file():
        return read_text(path)
    shipped = {fold(file.stem): file for file in sorted(SHIPPED.glob("*.toml"))}
    if not (file := shipped.get(fold(str(path)).removesuffix(".toml"))):
        raise InputError(
            f"{path}: no such file, and no such shipped recipe. These are shipped: "
            f"{', '.join(file.stem for file in shipped.values())}."
        )
    return read_text(file).replace('"../', '"')  # the files lie one folder below their data


def load_recipe(path: Path, flags: Mapping[str, Any]) -> Recipe:
    """`flags` replace the file's values, by dotted key.

    Paths in the file are relative to the file, and paths in `flags` to the working directory.
    So are those of a shipped recipe, for which `path` is its name.
    """
    document = read_toml(path) if path.is_file() else tomllib.loads(recipe_text(path))
    values = _folded(flatten(document), path)
    if any(key.startswith("reward.terms.") for key in values):
        raise InputError(f"{path}: write [[reward.terms]], with two brackets, above each term.")
    if isinstance(version := values.get("format"), int):
        check_format(path, version, FORMAT)
    changes = _folded(plain_values(flags), "the flags")
    for table in VIDEO_TABLES:  # a flag for the text replaces a file, and the other way round
        either = {f"{table}.negative_prompt", f"{table}.negative_prompt_file"}
        if either & changes.keys():
            values = {key: value for key, value in values.items() if key not in either}
    for judge in JUDGES:  # likewise for a URL and a server. An empty URL asks for a local judge.
        if changes.get(f"{judge}.serve"):
            values.pop(f"{judge}.base_url", None)
        if f"{judge}.base_url" in changes:
            values.pop(f"{judge}.serve", None)
    whole = values | changes
    values = _anchored(values, path.parent, whole) | _anchored(changes, Path(), whole)
    source = f"{path} with its flags" if flags else path
    tables = nest(values, source)
    if "final_eval" in map(fold, [*document, *flags]):  # it counts even if it has no keys
        tables.setdefault("final_eval", {})
    recipe = validate(Recipe, tables, source)
    if "train.objective" not in changes:
        _refuse_flags_of_other_objectives(changes, recipe.train.objective)
    return recipe


def save_recipe(path: Path, recipe: Recipe) -> None:
    values = flatten(recipe.model_dump(mode="json", exclude_none=True))
    set_values = {key: value for key, value in values.items() if value is not None}
    write_text(path, tomli_w.dumps(nest(set_values, path)))


def _refuse_flags_of_other_objectives(flags: Iterable[str], objective: str) -> None:
    """A sweep over such a flag would repeat one run. A file may hold every objective's keys."""
    for key in flags:
        owner = "grpo" if key in GRPO_NOISE else key.partition(".")[0]
        if owner in (*OBJECTIVES, "objective") and owner != table_of_objective(objective):
            which = f"the objective {owner}" if owner in OBJECTIVES else "an objective of your own"
            raise InputError(
                f"{key} applies only to {which}, but the recipe's is {objective}. "
                "Leave it out, or name the objective that you want with --train.objective."
            )


def _folded(values: Mapping[str, Any], source: object) -> dict[str, Any]:
    """Give each key one spelling, so that a flag always replaces the file's value."""
    folded: dict[str, Any] = {}
    for key, value in values.items():
        if (name := fold(key)) in folded:
            raise InputError(f"{source}: {name} is given twice. Remove one.")
        folded[name] = value
    return FrameCounts.spelt_out(folded)


def _anchored(values: dict[str, Any], start: Path, whole: dict[str, Any]) -> dict[str, Any]:
    """Make paths absolute. A hosted judge's name is never a path, whatever folders there are."""
    anchored = dict(values)
    if "reward.terms" in values:
        anchored["reward.terms"] = _anchored_terms(values["reward.terms"], start)
    for key in (f"{judge}.serve" for judge in JUDGES):
        if isinstance(command := values.get(key), list):
            anchored[key] = [_anchored_word(str(word), start) for word in command]
    for key in IMPORT_PATHS:
        is_hosted = any(whole.get(f"{key.partition('.')[0]}.{at}") for at in ("base_url", "serve"))
        if isinstance(value := values.get(key), str) and not is_hosted:
            anchored[key] = with_absolute_file(value, start)
    for key in (*PATHS, *FOLDERS_OR_NAMES):
        if isinstance(value := values.get(key), str) and value.strip():
            is_built_in = key.endswith(".prompt_file") and fold(value) == BUILT_IN
            if is_built_in or value.strip().startswith(ON_THE_HUB):
                anchored[key] = BUILT_IN if is_built_in else value
                continue
            path = (start / Path(value.strip()).expanduser()).resolve()
            table = key.partition(".")[0]
            is_hosted = bool(whole.get(f"{table}.base_url"))
            is_name = table in JUDGES and (is_hosted or value.strip() in SIMULATED_JUDGES)
            if key in PATHS or (path.is_dir() and not is_name):
                anchored[key] = str(path)
    return anchored


def _anchored_word(word: str, start: Path) -> str:
    """A word of a command is a path if it looks like one, and that path exists."""
    path = os.path.abspath(start / word)  # noqa: PTH100 - a link may lead out of its environment
    return path if set(word) & set("./") and os.path.exists(path) else word  # noqa: PTH110


def _anchored_terms(terms: Any, start: Path) -> Any:
    """What is not a list of tables is left for validation to refuse."""
    if isinstance(terms, str):  # a flag: FUNCTION=WEIGHT,FUNCTION=WEIGHT
        pairs = (term.partition("=") for term in split_commas(terms))
        terms = [{"function": name, "weight": weight.strip() or 1} for name, _, weight in pairs]
    if not isinstance(terms, list | tuple) or not all(isinstance(term, dict) for term in terms):
        return terms

    def anchored(key: str, value: Any) -> Any:
        is_function = fold(key) == "function" and isinstance(value, str)
        return with_absolute_file(value, start) if is_function else value

    return [{key: anchored(key, value) for key, value in term.items()} for term in terms]
