"""Find, from a run's metrics, that it cannot learn. Each finding names a cause and a key."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from labinstruct.caveats import Caveat, CaveatKind
from labinstruct.data.task import Level
from labinstruct.plugins import table_of_objective
from labinstruct.runs.folder import FINAL, RunFolder
from labinstruct.runs.metrics_file import MetricsFile, Row, steps_in
from labinstruct.runs.stops_file import StopsFile

# A long run has many chances of bad luck, so its latest quarter counts, within these limits.
MIN_GROUPS, MAX_GROUPS = 16, 128
MAX_NO_SIGNAL_SHARE = 0.9
# The groups tie because the tasks are solved, if this share of those that tie passes every item.
MIN_PASSING_SHARE = 0.8
# A difference between rollouts, in % of the pixel range, that is below the codec's own error.
MIN_DIVERSITY = 0.5
# A step at the default learning rate changes a new adapter by about a hundredth.
MIN_ADAPTER_CHANGE = 1e-5
MIN_SHARE_OF_BASE = 1 / 3
MAX_CHANCE = 0.01
MIN_FALL = 10

Tables = Mapping[str, Any]
"""A recipe as plain data."""


@dataclass(frozen=True)
class Finding:
    key: str
    """The recipe key that overrules it."""
    reason: str
    remedy: str = ""
    is_success: bool = False
    """The run has nothing left to learn."""


def diagnose(rows: Sequence[Row], recipe: Tables, counted_from: int = 0) -> list[Finding]:
    """Return what holds after the last row. Only the steps after `counted_from` count."""
    steps = [row for row in steps_in(rows) if row["step"] > counted_from]
    per_step = recipe["rollout"]["tasks_per_step"]
    groups = min(MAX_GROUPS, max(MIN_GROUPS, len(steps) * per_step / 4))
    rounds = sorted((row for row in rows if "dev/judged" in row), key=lambda row: row["round"])
    findings = [_fall_on_dev(rounds, counted_from, recipe)]
    if len(steps) * per_step >= MIN_GROUPS:
        latest = steps[-math.ceil(groups / per_step) :]
        if steps[-1]["step"] - counted_from <= math.ceil(MAX_GROUPS / per_step) and rounds:
            findings.append(_weak_rollouts(steps, rounds[0], recipe))
        findings += [_ties(latest, recipe), _still_adapter(latest, recipe)]
    return [finding for finding in findings if finding]


def training_caveats(run: RunFolder) -> list[Caveat]:
    """Say why the run stopped, if no step changed its adapter, and if its curves have a gap."""
    metrics, stops = MetricsFile(run.metrics), StopsFile(run.path).stops
    facts = [stop.text for stop in stops]
    if {row.get("train/updates") for row in steps_in(metrics.rows)} == {0}:
        facts.append("No step changed the adapter, because every group had equal rewards.")
    caveats = [Caveat(kind=CaveatKind.NOT_LEARNING, text=fact) for fact in facts]
    if gap := metrics.describe_gap(metrics.last_step):
        caveats.append(Caveat(text=gap))
    return caveats


def _ties(steps: Sequence[Row], recipe: Tables) -> Finding | None:
    share = _mean(steps, "no_signal_share")
    if round(share, 9) < MAX_NO_SIGNAL_SHARE or any("train/passing_share" not in s for s in steps):
        return None
    reason = f"In {_span(steps)}, {share:.0%} of the groups had equal rewards, and so no gradient."
    if _mean(steps, "passing_share") >= MIN_PASSING_SHARE * share:
        return Finding("stop.ties", f"{reason} Their videos pass every item.", is_success=True)
    reward = recipe["reward"]
    if _mean(steps, "diversity") < MIN_DIVERSITY:
        remedy = "The videos of a group are almost identical. " + (
            "Raise rollout.noise_level, or lower rollout.window_start."
            if recipe["train"]["objective"] == "grpo"
            else "Lower rollout.guidance, or raise rollout.steps."
        )
    elif _mean(steps, "pooled/overall") < 1 and reward["overall"] and not reward["dense"]:
        remedy = (
            "Nearly every video scores 0. Set reward.dense to 0.1, or raise rollout.group_size."
        )
    else:
        remedy = (
            "The judge gives different videos the same verdicts. Raise rollout.group_size, or "
            "check judge.model with `labinstruct audit`."
        )
    return Finding("stop.ties", reason, remedy)


def _still_adapter(steps: Sequence[Row], recipe: Tables) -> Finding | None:
    settings = recipe["train"]
    updated = [row for row in steps if "train/adapter_change" in row]
    if not updated or steps[0]["step"] < settings["warmup_steps"]:
        return None
    if (change := _mean(updated, "adapter_change")) >= MIN_ADAPTER_CHANGE:
        return None
    key = "learning_rate"
    if _mean(updated, "grad_norm") > 1000 * settings["max_grad_norm"]:
        key = "max_grad_norm"
    reason = f"In {_span(steps)}, a step changed the adapter by only {change:.1g} of its size."
    return Finding("stop.still_adapter", reason, f"Raise train.{key}, which is {settings[key]:g}.")


def _weak_rollouts(steps: Sequence[Row], start: Row, recipe: Tables) -> Finding | None:
    """Unjudged videos count in the rollouts' favour, and round 0 has their mix of levels."""
    parts = [(row, level, row.get(f"train/{level}/groups", 0)) for row in steps for level in Level]
    parts = [(row, level, groups) for row, level, groups in parts if groups]
    weights = [groups for *_, groups in parts]
    if start["round"] or sum(weights) < MIN_GROUPS:
        return None

    def of_round_0(split: str) -> float:
        return fmean([_overall(start, f"{split}/{level}", "min") for _, level, _ in parts], weights)

    rollouts = fmean([_overall(row, f"train/{level}", "max") for row, level, _ in parts], weights)
    base, place = of_round_0("dev"), "on dev"
    counts = [start["dev/judged"], 0 if recipe.get("test_judge") else start.get("test/judged", 0)]
    # A small dev set may have been lucky.
    if all(counts) and (both := fmean([base, of_round_0("test")], counts)) < base:
        base, place = both, "on dev and test"
    # Test may just have easier tasks, unless its own score falls as far at the rounds' settings.
    final = 0 if recipe.get("test_judge") else of_round_0(FINAL)
    if final > base and of_round_0("test") < MIN_SHARE_OF_BASE * final:
        base, place = final, "on test in the final evaluation"
    if rollouts >= MIN_SHARE_OF_BASE * base or _chance(rollouts, base, sum(weights)) > MAX_CHANCE:
        return None
    reason = (
        f"The rollouts of {_span(steps)} have an Overall of at most {rollouts:.1f}, where round 0 "
        f"has {base:.1f} {place}."
    )
    remedy = "Look at them in rollouts/. Raise rollout.steps, rollout.height and rollout.width"
    noise = ", or lower rollout.noise_level" if recipe["train"]["objective"] == "grpo" else ""
    return Finding("stop.weak_rollouts", reason, f"{remedy}, or set rollout.guidance{noise}.")


def _chance(found: float, expected: float, groups: float) -> float:
    """Bound the chance of so low a mean, for scores from 0 to 100 with any spread (Hoeffding)."""
    low, mean = max(found / 100, 1e-9), min(expected / 100, 1 - 1e-9)
    divergence = low * math.log(low / mean) + (1 - low) * math.log((1 - low) / (1 - mean))
    return math.exp(-groups * divergence)


def _fall_on_dev(rounds: Sequence[Row], counted_from: int, recipe: Tables) -> Finding | None:
    """Dev is small, so it takes two rounds in a row whose intervals lie below an earlier one's."""
    key, (earlier, latest) = "dev/pooled/overall", (rounds[:-2], rounds[-2:])
    earlier = [row for row in earlier if f"{key}_low" in row]
    if not earlier or latest[0]["step"] <= counted_from:
        return None
    best, now = max(earlier, key=lambda row: row[key]), latest[-1]
    for row in latest:
        if row.get(f"{key}_high", 100) >= best[f"{key}_low"] or row[key] > best[key] - MIN_FALL:
            return None
    remedy, table = "Lower train.learning_rate", table_of_objective(recipe["train"]["objective"])
    if "kl" in (recipe.get(table) or {}):
        remedy += f", or raise {table}.kl"
    reason = (
        f"Overall on dev fell from {best[key]:.1f} in round {best['round']:.0f} to {now[key]:.1f} "
        f"in round {now['round']:.0f}."
    )
    return Finding("stop.fall_on_dev", reason, f"{remedy}.")


def _overall(row: Row, view: str, bound: str) -> float:
    return row.get(f"{view}/overall", row.get(f"{view}/overall_{bound}", 0))


def _mean(steps: Sequence[Row], name: str) -> float:
    return fmean(row.get(f"train/{name}", 0) for row in steps)


def _span(steps: Sequence[Row]) -> str:
    first, last = int(steps[0]["step"]), int(steps[-1]["step"])
    return f"step {last}" if first == last else f"steps {first} to {last}"
