"""Copy out the adapter that is best on dev, with a model card."""

import logging
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import tomli_w

from labinstruct.benchmark.contamination import MARKS, mark, reasons_in
from labinstruct.caveats import texts
from labinstruct.errors import InputError
from labinstruct.eval.report.document import Number
from labinstruct.eval.report.formats import markdown_code, markdown_text
from labinstruct.eval.scoreboard import FORMAT
from labinstruct.eval.summary import INTERVAL_NOTE, VIEW_TITLES, shown_views
from labinstruct.files import check_format, read_json, read_text, staged, write_text
from labinstruct.models.adapter_files import WEIGHTS, adapter_files, adapter_fingerprint
from labinstruct.models.hub import is_folder
from labinstruct.models.registry import full_name
from labinstruct.models.settings import GenerationSettings
from labinstruct.models.usage import usage_of_unrecorded_run
from labinstruct.plugins import without_folder
from labinstruct.progress import printable_lines
from labinstruct.runs.folder import (
    FINAL,
    RunFolder,
    RunRecord,
    best_round,
    dev_overalls,
    reported_split,
    require_scores_of,
)
from labinstruct.runs.results import describe_settings, settings_caveats

logger = logging.getLogger(__name__)

# Cards get published, so they show no folder and no server.
SHOWN_TABLES = ("seed", "reward", "rollout", "train")
SHOWN_JUDGE_KEYS = ("model", "temperature", "reasoning_effort", "detail", "votes")
# For the runs whose run.json does not record the objective's title.
UNRECORDED_TITLES = {"grpo": "GRPO", "nft": "DiffusionNFT"}


@dataclass(frozen=True)
class Export:
    folder: Path
    round: int
    dev_overall: float
    dev_overall_at_start: float


def export(run: RunFolder, out: Path | None) -> Export:
    if (record := run.record()) is None:
        raise InputError(f"{run.path} is not a run: it has no run.json. Name train's --out.")
    if (best := best_round(run)) is None:
        raise InputError(f"{run.path} has no evaluated checkpoint yet. Let a round finish.")
    split = None if run.skipped_test(best) else reported_split(run, (0, best))
    for round_ in (0, best):
        require_scores_of(run, round_, split or "dev")
    dev = dev_overalls(run)
    source = run.checkpoint(best)
    out = out or Path("checkpoints", f"{run.path.resolve().name}-{source.name}")
    result = Export(out, best, dev[best], dev[0])

    if (out / WEIGHTS).exists() and adapter_fingerprint(out) == adapter_fingerprint(source):
        _renew_card(run, record, result, split)
        return result
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise InputError(f"{out} already holds something else. Choose another --out.")
    files = [file.relative_to(source) for file in adapter_files(source)]
    card = _model_card(run, record, result, split)
    with staged(out.absolute()) as stage:
        write_text(stage / "README.md", card)
        for caveat in run.caveats(best):
            if caveat.kind in MARKS:
                mark(stage, reasons_in(run.path, caveat), caveat)
        for file in files:
            (stage / file).parent.mkdir(exist_ok=True)
            shutil.copyfile(source / file, stage / file)
    return result


def _renew_card(run: RunFolder, record: RunRecord, export: Export, split: str | None) -> None:
    """Replace a card that was written before the run had these scores, unless it was edited."""
    file = export.folder / "README.md"
    if split is None or not file.exists():
        return
    found, card = read_text(file), _model_card(run, record, export, split)
    earlier = (None, "test") if split == FINAL else (None,)
    if any(found == _model_card(run, record, export, each) for each in earlier):
        write_text(file, card)
    elif found != card:
        logger.warning(f"{file} differs from the run's card, and was kept. Use another --out.")


def _model_card(run: RunFolder, record: RunRecord, export: Export, split: str | None) -> str:
    """`split` holds the test scores to show. It is None if the round has none yet."""
    recipe, model = record.recipe.model_dump(), full_name(record.recipe.model.path)
    revision, objective = record.resume_info.revision, recipe["train"]["objective"]
    table = record.settings_of(split or "dev")
    of_videos = {key: table.get(key) for key in GenerationSettings.model_fields}
    settings = GenerationSettings.model_validate(of_videos)
    usage = record.final_usage if split == FINAL else record.usage
    if record.family is None:
        usage = usage_of_unrecorded_run(run.checkpoint(export.round), model, revision, settings)
    shown = _published_recipe(recipe, objective)
    before, after = (_scores(run, n, split) if split else None for n in (0, export.round))
    caveats = run.caveats(export.round) + settings_caveats(record, split or "dev")

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("labinstruct.runs"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    templates.filters |= {"code": markdown_code, "text": markdown_text, "lines": printable_lines}
    card = templates.get_template("model_card.md.jinja").render(
        model=model,
        revision=None if is_folder(model) else revision,
        family=record.family,
        objective=record.objective or UNRECORDED_TITLES[objective],
        judge=shown["judge"]["model"],
        terms=_weighted_terms(shown["reward"]),
        lora=record.recipe.lora,
        usage=usage,
        settings=settings.of_videos(),
        training=tomli_w.dumps(shown),
        export=export,
        warnings=texts(caveats),
        views={v: VIEW_TITLES[v] for v in shown_views(after, bool)} if after else {},
        overall=_overall,
        interval_note=INTERVAL_NOTE,
        before=before,
        after=after,
        dev_settings=describe_settings(record, "dev") if split == FINAL else None,
    )
    return card + "\n"


def _published_recipe(recipe: dict[str, Any], objective: str) -> dict[str, Any]:
    shown = {table: recipe[table] for table in (*SHOWN_TABLES, objective)}
    shown["judge"] = {key: recipe["judge"].get(key) for key in SHOWN_JUDGE_KEYS}
    if not recipe["judge"].get("base_url"):
        shown["judge"]["model"] = without_folder(recipe["judge"]["model"])
    for term in shown["reward"].get("terms", ()):
        term["function"] = without_folder(term["function"])
    return {table: _without_nulls(value) for table, value in shown.items()}


def _without_nulls(value: Any) -> Any:
    """TOML has no null."""
    if not isinstance(value, dict):
        return value
    return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}


def _weighted_terms(reward: dict[str, Any]) -> dict[str, float]:
    weights = {"overall": reward.get("overall", 1)}
    weights |= {term["function"]: term["weight"] for term in reward.get("terms", ())}
    return {function: weight for function, weight in weights.items() if weight}


def _scores(run: RunFolder, round_: int, split: str) -> Any:
    file = run.evaluation(round_, split) / "scores.json"
    scores = read_json(file)
    check_format(file, scores["format"], FORMAT)
    return scores


def _overall(scores: Any, view: str) -> Number:
    """A scores file need not have intervals."""
    intervals = scores.get("intervals", {}).get(view) or {}
    return Number((scores[view] or {}).get("overall"), intervals.get("overall"))
