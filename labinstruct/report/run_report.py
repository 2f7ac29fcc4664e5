"""A run's report: the test set before training and in the best round on dev, with the curves."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from labinstruct import migrations
from labinstruct.caveats import Caveat, CaveatKind, label, texts
from labinstruct.eval.reader import Reader
from labinstruct.eval.result import EvalResult
from labinstruct.eval.summary import VIEWS, shown_views
from labinstruct.report.charts import Chart
from labinstruct.report.document import VIEW_TITLES, Table
from labinstruct.report.html_report import Background, write_report
from labinstruct.runs.diagnosis import training_caveats
from labinstruct.runs.folder import (
    FINAL,
    SECOND_DEV,
    RunFolder,
    RunRecord,
    evaluated_rounds,
    reported_split,
    why_no_choice,
)
from labinstruct.runs.metrics_file import MetricsFile, Row, has_rewards
from labinstruct.runs.recipe_keys import experiment_of
from labinstruct.runs.results import (
    describe_settings,
    open_round,
    reported_round,
    round_of,
    stand_in_caveats,
    trained_rounds,
)

COLLAPSE_METRICS = ("motion", "drift", "diversity")
SAME_JUDGE = "The judge that gave these scores also gave the reward in training."


def before_and_after(run: RunFolder, reader: Reader, after: int) -> list[EvalResult]:
    """Open round 0 and the round `after`: their final evaluations, if both have one."""
    record = run.record()
    start = "Starting adapter" if record and record.recipe.lora.init else "Base model"
    names = {n: f"Round {n}" if n else start for n in (0, after)}
    split = reported_split(run, names)
    return [replace(open_round(run, n, reader, split), name=name) for n, name in names.items()]


def write_run_report(run: RunFolder, page: Path, reader: Reader, published: bool = False) -> None:
    if reason := why_no_choice(run):
        shown, stand_in = 0, [Caveat(text=reason)]
    else:
        shown, stand_in = reported_round(run), stand_in_caveats(run)
    results = before_and_after(run, reader, shown)
    facts, notes = {}, texts([*stand_in, *training_caveats(run), *_latest_caveats(run)])
    rows, of_curves = MetricsFile(run.metrics).rows, ""
    if record := run.record():
        facts["Recipe"] = _recipe_summary(record, has_rewards(rows))
        if record.settings_of(FINAL):
            split = reported_split(run, (0, shown))
            source = "The final evaluation" if split == FINAL else "The rounds' evaluation"
            facts["Scores"] = f"{source}, with {describe_settings(record, split)}"
            of_curves = f", with {describe_settings(record, 'test')}"
    if shown:
        facts["Checkpoint"] = f"Round {shown} of {evaluated_rounds(run)[-1]}"
        if not stand_in:
            facts["Checkpoint"] += ", the best checkpoint on the dev set"
        if has_rewards(rows) and not (record and record.has_another_test_judge):
            notes.append(SAME_JUDGE)
    title, charts = f"{run.path.resolve().name}: the test set", _charts(rows, shown, of_curves)
    write_report(page, title, results, charts, published, Background(facts, notes))


def with_its_round(row: EvalResult) -> EvalResult:
    """Label a row with the round of each of its seeds, since dev may have chosen any."""
    rounds = [str(found.round) for seed in row.each_seed if (found := round_of(seed))]
    if len(set(rounds)) > 1:
        return row.with_caveats([label(f"rounds {', '.join(rounds)}")])
    return row.with_caveats([label(f"round {rounds[0]}")]) if rounds else row


def background_of(results: Sequence[EvalResult]) -> Background:
    """Describe the training of each result that is a trained round of a run."""
    recipes, rewarded, experiments = {}, [], {}
    for result in results:
        if trained := trained_rounds(result):
            is_rewarded = has_rewards(MetricsFile(trained[0].run.metrics).rows)
            recipes[f"Recipe of {result.name}"] = _recipe_summary(trained[0].record, is_rewarded)
            experiments[result.name] = [experiment_of(each.record) for each in trained]
            if is_rewarded and not trained[0].record.has_another_test_judge:
                rewarded.append(result.name)
    notes = [f"{', '.join(rewarded)}: {SAME_JUDGE}"] if rewarded else []
    return Background(recipes, notes, _differing_settings(experiments))


def _differing_settings(experiments: Mapping[str, Sequence[Mapping[str, Any]]]) -> Table | None:
    """`experiments` has the settings of each seed, by the name of its row."""

    def cell(seeds: Sequence[Mapping[str, Any]], key: str) -> str:
        values = ("not set" if seed.get(key) is None else str(seed[key]) for seed in seeds)
        return ", ".join(dict.fromkeys(values))

    keys = dict.fromkeys(key for seeds in experiments.values() for seed in seeds for key in seed)
    rows = ([key, *(cell(seeds, key) for seeds in experiments.values())] for key in keys)
    differing = [row for row in rows if len(set(row[1:])) > 1]
    if not differing:
        return None
    return Table("Settings that differ between the runs", ["", *experiments], differing)


def _latest_caveats(run: RunFolder) -> list[Caveat]:
    """Return the latest caveats of each kind. They may be on a round after the one shown."""
    latest: dict[CaveatKind, list[Caveat]] = {}
    for round_ in evaluated_rounds(run):
        caveats = run.caveats(round_)
        latest |= {each.kind: [c for c in caveats if c.kind is each.kind] for each in caveats}
    return [caveat for caveats in latest.values() for caveat in caveats]


def _recipe_summary(record: RunRecord, has_rollouts: bool) -> str:
    recipe = record.recipe.model_dump()
    train, rollout = recipe["train"], recipe["rollout"]
    summary = (
        f"{record.objective}, LoRA rank {record.recipe.lora.rank}, "
        f"learning rate {train['learning_rate']:g}, {train['steps_per_round']} steps a round"
    )
    if has_rollouts:
        summary += f", {rollout['tasks_per_step']} groups of {rollout['group_size']} videos a step"
        summary += ", long tasks one segment at a time" if rollout["stepwise"] else ""
    return summary


def _charts(rows: Sequence[Row], shown_round: int, of_curves: str) -> list[Chart]:
    """`of_curves` ends the titles of the held-out curves."""
    rows = list(map(migrations.charted_metrics, rows))

    def points(*keys: str) -> list[tuple[float, ...]]:
        return sorted(tuple(row[key] for key in keys) for row in rows if keys[-1] in row)

    def overall(split: str) -> Chart:
        views = shown_views({v: f"{split}/{v}/overall" for v in VIEWS}, points)
        keys = {VIEW_TITLES[view]: views[view] for view in ("pooled", "L1", "L2") if view in views}
        lines = {name: points("round", key) for name, key in keys.items()}
        bands = {name: points("round", f"{key}_low", f"{key}_high") for name, key in keys.items()}
        title = f"Overall on {split}{of_curves}"
        marks = {f"Round {shown_round}": shown_round} if shown_round else {}
        return Chart(title, "round", lines, (0, 100), bands, marks)

    def per_step(title: str, key: str, y_range: tuple[float, float] | None = None) -> Chart:
        return Chart(title, "step", {title: points("step", f"train/{key}")}, y_range)

    charts = [overall("test"), overall("dev")]
    judges = {"The reward's judge": "dev", "The second judge": SECOND_DEV}
    by_judge = {name: points("round", f"{key}/pooled/overall") for name, key in judges.items()}
    if all(by_judge.values()):
        charts.append(Chart("Both judges on dev", "round", by_judge, (0, 100)))

    charts += [per_step("Training reward", "reward"), per_step("Training loss", "loss")]
    prefix = "train/reward/"
    terms = dict.fromkeys(key for row in rows for key in row if key.startswith(prefix))
    if len(terms) > 1:
        lines = {key.removeprefix(prefix): points("step", key) for key in terms}
        charts.append(Chart("Reward terms, before weighting", "step", lines))

    collapse = {name.capitalize(): points("step", f"train/{name}") for name in COLLAPSE_METRICS}
    return [
        *charts,
        per_step("Standard deviation of the reward within a group", "reward_std"),
        per_step("KL to the base model", "kl"),
        per_step("Share of groups with no signal", "no_signal_share", (0, 1)),
        per_step("Clip fraction", "clip_fraction", (0, 1)),
        Chart("Pixel differences in rollouts, in %", "step", collapse),
    ]
