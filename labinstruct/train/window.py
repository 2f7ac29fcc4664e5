"""Place the window of trained steps so that every expert of the model learns."""

from labinstruct.models.registry import Model
from labinstruct.runs.diagnosis import Finding
from labinstruct.runs.folder import RunRecord
from labinstruct.schema import validate
from labinstruct.train.config import Recipe, RolloutSettings

PLACING_KEYS = ("steps", "shift", "solver", "window_size")


def with_window(recipe: Recipe, model: Model, record: RunRecord | None) -> Recipe:
    """Fill in rollout.window_start. The model's defaults must have been filled in."""
    rollout = recipe.rollout.model_dump()
    if rollout["window_start"] is not None:
        return recipe
    begun = getattr(record and record.recipe, "rollout", None)
    if begun and all(begun.get(key) == rollout[key] for key in PLACING_KEYS):
        start = begun["window_start"]
    else:  # early steps decide what happens in a video
        *_, last = filter(None, model.steps_by_transformer(recipe.rollout).values())
        start = max(0, last.start + 1 - rollout["window_size"])
    placed = validate(RolloutSettings, rollout | {"window_start": start}, "With the default window")
    return recipe.model_copy(update={"rollout": placed})


def idle_expert(recipe: Recipe, model: Model) -> Finding | None:
    if recipe.is_supervised:  # it trains at all noise levels
        return None
    window, experts = recipe.rollout.window, model.steps_by_transformer(recipe.rollout)
    if not (idle := [name for name, steps in experts.items() if not set(steps) & set(window)]):
        return None
    remedy = "It runs in no step of a rollout. Raise rollout.steps, or change rollout.shift."
    if all(experts.values()):
        first, *_, last = experts.values()
        remedy = (
            f"Set rollout.window_start = {first[-1]} and rollout.window_size = "
            f"{last[0] - first[-1] + 1}."
        )
    reason = f"The expert {idle[0]} runs in no step of the window, so its adapter does not learn."
    return Finding("stop.idle_expert", reason, remedy)
