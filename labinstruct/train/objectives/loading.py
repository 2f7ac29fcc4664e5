"""Find a recipe's objective. This imports a user's code, so reading a run never comes here."""

import inspect
from typing import TYPE_CHECKING, Any

from labinstruct.errors import InputError
from labinstruct.plugins import code_fingerprint, load_object
from labinstruct.schema import Settings, validate
from labinstruct.train.config import Recipe
from labinstruct.train.objective_settings import OBJECTIVES

if TYPE_CHECKING:
    from labinstruct.train.objectives.base import Objective

OBJECTIVE = "train.objective"
METHODS = ("start_group", "sample", "losses", "finish_step")
ARGUMENTS = ("settings", "rollout", "lora", "velocity_tolerance")


def objective_class(name: str) -> "type[Objective[Any]]":
    path = OBJECTIVES[name].import_path if name in OBJECTIVES else name
    objective: type[Objective[Any]] = load_object(path, OBJECTIVE)
    if name not in OBJECTIVES and (fault := _fault_of(objective)):
        raise InputError(f"{OBJECTIVE} is {name!r}, but {fault}. See docs/extending.md.")
    return objective


def settings_of(recipe: Recipe) -> Settings:
    name = recipe.train.objective
    objective = objective_class(name)
    if name in OBJECTIVES:
        return getattr(recipe, name)  # type: ignore[no-any-return]
    kind: type[Settings] = getattr(objective, "settings_class", Settings)
    if recipe.objective and not kind.model_fields:
        raise InputError(f"[objective] has keys, but {name} has no settings_class that takes any.")
    return validate(kind, recipe.objective or {}, "[objective]")


def with_objective(recipe: Recipe) -> Recipe:
    """Check the objective. For a user's own, fill in [objective] with its defaults."""
    settings = settings_of(recipe)
    own = None if recipe.train.objective in OBJECTIVES else settings.model_dump(mode="json")
    return recipe.model_copy(update={"objective": own})


def objective_code(recipe: Recipe) -> dict[str, str]:
    """Return the fingerprint of a user's objective, as one of a run's inputs."""
    name = recipe.train.objective
    return {} if name in OBJECTIVES else {OBJECTIVE: code_fingerprint(name, OBJECTIVE)}


def _fault_of(objective: Any) -> str | None:
    if not inspect.isclass(objective):
        return "that is not a class"
    if missing := [name for name in METHODS if not callable(getattr(objective, name, None))]:
        return f"that class lacks {', '.join(missing)}"
    if not isinstance(getattr(objective, "title", None), str):
        return "that class lacks a title, which is its name on the model card"
    kind = getattr(objective, "settings_class", Settings)
    if not (inspect.isclass(kind) and issubclass(kind, Settings)):
        return "its settings_class is not a subclass of labinstruct.train.objectives.Settings"
    try:
        inspect.signature(objective).bind(*ARGUMENTS)
    except TypeError:
        return f"its __init__ does not take ({', '.join(ARGUMENTS)})"
    return None
