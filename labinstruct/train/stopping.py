"""Refuse or stop a run that cannot learn, or learns the wrong thing, unless a key overrules it."""

import logging
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from labinstruct.errors import InputError, RunStopped
from labinstruct.progress import printable
from labinstruct.runs.diagnosis import Finding, diagnose
from labinstruct.runs.folder import SECOND_DEV
from labinstruct.runs.metrics_file import MetricsFile, Row
from labinstruct.runs.stops_file import Outcome, Stop, StopsFile
from labinstruct.train.audited import failed_audit
from labinstruct.train.config import Recipe
from labinstruct.train.plan import Plan
from labinstruct.train.window import idle_expert

logger = logging.getLogger(__name__)

ALARM_REMEDY = (
    "Watch the dev videos. Then change [reward] or raise the objective's kl, or take a better "
    "judge.model for another run."
)


def check_settings(plan: Plan) -> list[Finding]:
    """Refuse settings with which a run would be wasted. Return the findings that are overruled."""
    recipe, record = plan.recipe, plan.folder.record()
    begun = record.recipe.model_dump() if record and plan.folder.has_trained else None

    def is_as_begun(table: str, *keys: str) -> bool:
        now: dict[str, Any] = getattr(recipe, table).model_dump()
        return begun is not None and all(begun[table].get(key) == now[key] for key in keys)

    if (unused := _unused_reward_key(recipe)) and not is_as_begun("reward", "dense", "shuffle"):
        raise InputError(unused)
    window = ("steps", "shift", "solver", "window_start", "window_size")
    checks = [
        (failed_audit(recipe.judge, recipe.train.audit), is_as_begun("train", "audit")),
        (idle_expert(recipe, plan.model), is_as_begun("rollout", *window)),
    ]
    for finding, is_too_late in checks:
        if finding and _is_in_force(plan, finding) and not is_too_late:
            raise InputError(_message(finding))
    return [finding for finding, _ in checks if finding]


def check_not_stopped(plan: Plan) -> None:
    """A run that would only stop again does so before its weights load."""
    metrics, run = MetricsFile(plan.folder.metrics), plan.folder
    step = metrics.last_step
    if step >= plan.steps or not StopsFile(run.path).holds_at(step):
        return
    findings = findings_after(plan, metrics.rows, step)
    if not run.has_scores(step // plan.recipe.train.steps_per_round, SECOND_DEV):
        findings = [each for each in findings if each.key != "alarm.stop"]  # it may be replaced
    stop_for(plan, findings, step)


def findings_after(plan: Plan, rows: Sequence[Row], step: int) -> list[Finding]:
    """A run that has nothing left to learn finishes its round, so that the round is whole."""
    counted_from = StopsFile(plan.folder.path).counted_from
    round_, into_round = divmod(step, plan.recipe.train.steps_per_round)
    findings = diagnose(rows, plan.recipe.model_dump(), counted_from)
    if into_round:
        return [finding for finding in findings if not finding.is_success]
    alarms = plan.folder.alarms(round_) if step > counted_from else []
    return [*(Finding("alarm.stop", alarm, ALARM_REMEDY) for alarm in alarms), *findings]


def halting(plan: Plan, findings: Sequence[Finding]) -> list[Finding]:
    """Return those that end the run. A fault counts for more than a success."""
    in_force = [finding for finding in findings if _is_in_force(plan, finding)]
    return [finding for finding in in_force if not finding.is_success] or in_force


def record_overruled(plan: Plan, findings: Sequence[Finding], step: int) -> None:
    """Record the findings whose key is false."""
    for finding in findings:
        if not _is_in_force(plan, finding):
            _record(plan, finding, "overruled", step)


def record_halt(plan: Plan, findings: Sequence[Finding], step: int) -> list[Stop]:
    return [_record(plan, f, "ended" if f.is_success else "stopped", step) for f in findings]


def record_start(plan: Plan, changes: Sequence[str], step: int) -> None:
    StopsFile(plan.folder.path).resume(step, _round_after(plan, step), changes)
    for finding in check_settings(plan):
        _record(plan, finding, "overruled", step)


def stop_for(plan: Plan, findings: Sequence[Finding], step: int) -> None:
    if not (faults := [each for each in halting(plan, findings) if not each.is_success]):
        return
    lines = [
        *map(_message, faults),
        f"The run is saved after step {step}. To resume it, add the new keys to the same command.",
    ]
    if rounds := step // plan.recipe.train.steps_per_round:
        lines.append(f"To finish with the rounds that it has, add --train.rounds {rounds}.")
    raise RunStopped("\n".join(lines))


def _unused_reward_key(recipe: Recipe) -> str | None:
    reward = recipe.reward
    if recipe.is_supervised:
        control = "reward.shuffle is set, but supervised training has no rewards. Leave it out."
        return control if reward.shuffle else None
    if reward.dense and not any(t.function == "overall" and t.weight for t in reward.all_terms):
        return "reward.dense changes Overall's term, but reward.overall is 0. Change one of them."
    return None


def _record(plan: Plan, finding: Finding, outcome: Outcome, step: int) -> Stop:
    round_ = _round_after(plan, step)
    stop = Stop(key=finding.key, outcome=outcome, step=step, round=round_, reason=finding.reason)
    if StopsFile(plan.folder.path).add(stop) and outcome == "overruled":
        logger.info(printable(stop.text))
    return stop


def _round_after(plan: Plan, step: int) -> int:
    return step // plan.recipe.train.steps_per_round + 1


def _is_in_force(plan: Plan, finding: Finding) -> bool:
    return bool(attrgetter(finding.key)(plan.recipe))


def _message(finding: Finding) -> str:
    overrule = f"To go on anyway, set {finding.key} to false: the results then record that."
    return printable(f"{finding.reason} {finding.remedy} {overrule}")
