"""Record what a run began with, and refuse to mix another experiment into its curves."""

import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from labinstruct.data.download import JUDGES_PROMPT
from labinstruct.errors import InputError
from labinstruct.files import write_json
from labinstruct.models.host_memory import dtype_name
from labinstruct.plugins import same_code, without_folder
from labinstruct.runs.folder import (
    FINAL,
    WEIGHTS,
    RunRecord,
    StoredRecipe,
    evaluated_rounds,
    require_scores_of,
)
from labinstruct.runs.metrics_file import MetricsFile
from labinstruct.runs.recipe_keys import FINGERPRINTED, FREE
from labinstruct.runs.stops_file import StopsFile
from labinstruct.schema import flatten, validate
from labinstruct.train.checkpoint import furthest_state
from labinstruct.train.config import Recipe
from labinstruct.train.monitor.sweep import trial_id
from labinstruct.train.objective_settings import OBJECTIVES
from labinstruct.train.objectives.loading import OBJECTIVE, objective_class
from labinstruct.train.plan import REFERENCE_CLIPS, Plan
from labinstruct.train.recipe_file import IMPORT_PATHS, save_recipe

# These leave the base model's evaluation valid, which may have taken hours.
FREE_UNTIL_FIRST_STEP = (
    *(f"{table}." for table in ("rollout", "train", "reward", *OBJECTIVES)),
    "objective",
    "data.level",
)
# A run that stopped itself may change the others, but its saved state depends on these.
FIXED_BY_FIRST_STEP = ("train.objective", "train.steps_per_round", "data.level")


def earlier_recipe(plan: Plan) -> Recipe | None:
    """Return the recipe with which the plan's folder was last used."""
    if record := plan.folder.record():
        return validate(Recipe, record.recipe.model_dump(), plan.folder.record_file)
    return None


def check_resumable(plan: Plan) -> None:
    run, record, earlier = plan.folder, plan.folder.record(), earlier_recipe(plan)
    if record is None or earlier is None:
        ours = (run.recipe_file, run.metrics, run.report, run.latest.parent)
        if taken := [path.name for path in ours if path.exists()]:
            raise InputError(
                f"{run.path} is not a run, but holds {', '.join(taken)}. Choose another --out."
            )
        return

    changes = list(_changed_settings(plan, record, earlier, _has_stopped(plan)))
    if changes := changes or _changed_inputs(plan, record):
        raise InputError(
            f"{run.path} holds another run: {'; '.join(changes)}. "
            f"To resume it as it was, name {run.recipe_file} as the recipe. Otherwise, choose "
            "another --out."
        )
    if run.has_trained or run.rounds_with_videos:
        _require_same_judges(plan, record, earlier)
    if any(round_ > plan.recipe.train.rounds for round_ in run.saved_rounds):
        raise InputError(
            f"train.rounds is {plan.recipe.train.rounds}, but {run.path} is past that. "
            f"Resume with --train.rounds {earlier.train.rounds} or more."
        )
    _require_saved_state(plan, record)
    for round_ in evaluated_rounds(run):
        require_scores_of(run, round_)


def changes_at_stop(plan: Plan) -> list[str]:
    """Describe the keys that were changed to resume a run that stopped itself."""
    record, earlier = plan.folder.record(), earlier_recipe(plan)
    if record and earlier and _has_stopped(plan):
        return list(_changed_settings(plan, record, earlier, has_stopped=False))
    return []


def record_run(plan: Plan) -> RunRecord:
    """Write run.json and recipe.toml."""
    recipe, earlier = plan.recipe, plan.folder.record()
    # The test folder's prompt stays a default, so that the folder may be moved.
    default = str(Path(recipe.data.test, JUDGES_PROMPT))
    for name, judge in recipe.judges_by_table.items():
        if judge.prompt_file == default:
            recipe = recipe.model_copy(
                update={name: judge.model_copy(update={"prompt_file": None})}
            )
    record = RunRecord(
        id=earlier.id if earlier else trial_id() or secrets.token_hex(6),
        recipe=StoredRecipe.model_validate(recipe.model_dump(mode="json")),
        inputs=plan.inputs,
        judges={name: judge.identity() for name, judge in plan.recipe.judges_by_table.items()},
        dev_tasks=plan.dev_tasks,
        same_area_families=plan.model.same_area_families,
        renames_loras=plan.model.renames_loras,
        cuts_inputs=plan.model.cuts_inputs,
        model_content=plan.model.content,
        clips_content=plan.clips_content,
        dtype=dtype_name(plan.model, recipe.model),
        family=plan.model.family,
        usage=plan.model.usage(recipe.eval, plan.frozen_lora),
        final_usage=plan.model.usage(recipe.final_eval, plan.frozen_lora)
        if recipe.final_eval
        else None,
        objective=objective_class(recipe.train.objective).title,
        supervised=recipe.is_supervised,
        reward_code=plan.reward_function.code,
    )
    plan.history.save_in(plan.folder.path)
    write_json(plan.folder.record_file, record.model_dump(mode="json"))
    save_recipe(plan.folder.recipe_file, recipe)
    return record


def _require_same_judges(plan: Plan, record: RunRecord, earlier: Recipe) -> None:
    """A second judge may be replaced by another model, whose verdicts then say who gave them."""
    for name, settings in plan.recipe.judges_by_table.items():
        was, now = record.judges.get(name), settings.identity()
        if name == "planner" and not _has_planned(plan, earlier):
            continue
        if was and not now.can_reuse(was) and (name != "second_judge" or str(was) == str(now)):
            verb = "planned" if name == "planner" else "judged"
            raise InputError(
                f"{plan.folder.path} holds a run that was {verb} by {was.why_not(now, name)}. "
                "Resume it with that judge, or choose another --out."
            )


def _require_saved_state(plan: Plan, record: RunRecord) -> None:
    """Steps that are taken again need not give the same weights, so no result may be ahead."""
    run, steps_per_round = plan.folder, plan.recipe.train.steps_per_round
    step, _ = furthest_state(run, record.id)
    ahead = [run.checkpoint(n) for n in run.saved_rounds if n * steps_per_round > step]
    ahead += [
        run.evaluation(n, "test").parent
        for n in run.rounds_with_videos
        if n * steps_per_round > step
    ]
    if ahead:
        raise InputError(
            f"The saved state in {run.latest.parent} ends at step {step}, but the run has later "
            "results. Restore the missing checkpoints. Or, to train again from that step, move "
            f"these out of the run: {', '.join(map(str, ahead))}."
        )


def _has_planned(plan: Plan, earlier: Recipe) -> bool:
    """Until then the planner may change, so that a wrong name can be corrected."""
    run = plan.folder
    has_videos = bool(evaluated_rounds(run)) or any(run.path.glob("eval/*/*/videos/*/video.mp4"))
    return earlier.is_stepwise and has_videos


def _has_stopped(plan: Plan) -> bool:
    return StopsFile(plan.folder.path).holds_at(MetricsFile(plan.folder.metrics).last_step)


def _changed_settings(
    plan: Plan, record: RunRecord, earlier: Recipe, has_stopped: bool
) -> Iterator[str]:
    has_trained, free = plan.folder.has_trained, FREE + FINGERPRINTED
    if has_stopped or not has_trained:
        free += FREE_UNTIL_FIRST_STEP
    if not any(plan.folder.evaluation(n, FINAL).exists() for n in plan.folder.rounds_with_videos):
        free += ("final_eval",)
    elif earlier.final_eval and not plan.recipe.final_eval:
        yield "[final_eval] was removed"
    if not _has_planned(plan, earlier):
        free += ("planner",)
    elif earlier.planner and not plan.recipe.planner:
        yield "[planner] was removed"
    old, new = _by_key(earlier), _by_key(plan.recipe)
    for key in new:
        is_fixed = not key.startswith(free) or (has_trained and key in FIXED_BY_FIRST_STEP)
        if is_fixed and old.get(key) != new[key]:
            yield f"{key} was {old.get(key)!r} and is now {new[key]!r}"
    if has_trained and not has_stopped:
        yield from _changed_terms(plan, record.reward_code, earlier)


def _changed_terms(plan: Plan, old_code: Mapping[str, str], earlier: Recipe) -> Iterator[str]:
    """A term is known by its name and its code, so its file may move."""
    old, new = ({t.name: t.weight for t in each.reward.terms} for each in (earlier, plan.recipe))
    for name in old | new:
        if name not in new:
            yield f"the reward term {name} was removed"
        elif name not in old:
            yield f"the reward term {name} was added"
        elif old[name] != new[name]:
            yield f"the weight of the reward term {name} was {old[name]:g} and is now {new[name]:g}"
        elif not same_code(old_code.get(name), plan.reward_function.code.get(name)):
            yield f"the code of the reward term {name} changed"


def _changed_inputs(plan: Plan, record: RunRecord) -> list[str]:
    old, new = record.inputs, plan.inputs
    changed = [what for what in old | new if not same_code(old.get(what), new.get(what))]
    if record.clips_content not in (None, plan.clips_content) and REFERENCE_CLIPS not in changed:
        changed.append(REFERENCE_CLIPS)
    if not plan.folder.has_trained:  # the objective may change, and it decides about the clips
        changed = [what for what in changed if what not in (OBJECTIVE, REFERENCE_CLIPS)]
    if record.model_content not in (None, plan.model.content) and WEIGHTS not in changed:
        changed.append(WEIGHTS)
    changes = [f"the content of {key} changed" for key in changed]
    if record.dtype not in (None, dtype := dtype_name(plan.model, plan.recipe.model)):
        changes.append(f"it ran in {record.dtype}, and this model.device would use {dtype}")
    return changes


def _by_key(recipe: Recipe) -> dict[str, Any]:
    values = flatten(recipe.model_dump(mode="json", exclude={"reward": {"terms"}}))
    for key in IMPORT_PATHS:  # the code is among the inputs, so its file may move
        if values.get(key) and ".py:" in values[key]:
            values[key] = without_folder(values[key])
    return values
