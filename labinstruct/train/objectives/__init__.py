"""The training objectives. Each is one file here, and has its keys in objective_settings.py."""

import pkgutil
from typing import TYPE_CHECKING, Any

from labinstruct.errors import InputError
from labinstruct.train.objective_settings import OBJECTIVES

if TYPE_CHECKING:
    from labinstruct.train.objectives.base import Objective


def objective_class(name: str) -> "type[Objective[Any]]":
    try:
        objective: type[Objective[Any]] = pkgutil.resolve_name(OBJECTIVES[name].import_path)
    except Exception as error:  # a new objective's module may raise anything
        raise InputError(
            f"train.objective is {name}, but that objective cannot be imported: "
            f"{type(error).__name__}: {error}"
        ) from error
    return objective
