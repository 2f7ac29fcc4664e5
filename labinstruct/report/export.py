"""Copy out a round's adapter, with a model card. By default, it is the best round on dev."""

import logging
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import tomli_w

from labinstruct.caveats import NOT_CHOSEN_BY_DEV, Caveat, texts
from labinstruct.data.contamination import MARKS, mark, reasons_in
from labinstruct.data.trained_on import history_of
from labinstruct.errors import InputError
from labinstruct.eval.reader import Reader
from labinstruct.eval.result import EvalResult
from labinstruct.eval.rules import RANK
from labinstruct.eval.summary import Number, shown_summaries
from labinstruct.files import digest, staged, write_bytes, write_text
from labinstruct.models.adapter_files import WEIGHTS, adapter_files, adapter_fingerprint
from labinstruct.models.comfyui import comfyui_files
from labinstruct.models.frozen_lora import FrozenLora
from labinstruct.models.hub import is_folder
from labinstruct.models.registry import full_name
from labinstruct.models.settings import GenerationSettings
from labinstruct.plugins import table_of_objective, without_folder
from labinstruct.progress import printable_lines
from labinstruct.report.document import VIEW_TITLES, labelled
from labinstruct.report.formats import markdown_code, markdown_text
from labinstruct.report.notes import INTERVAL_NOTE
from labinstruct.runs.folder import (
    FINAL,
    FROZEN_LORA,
    RunFolder,
    RunRecord,
    reported_split,
    round_to_export,
)
from labinstruct.runs.results import describe_settings, open_round

logger = logging.getLogger(__name__)

# Cards get published, so they show no folder and no server.
SHOWN_TABLES = ("seed", "reward", "rollout", "train")
SHOWN_JUDGE_KEYS = ("model", "temperature", "reasoning_effort", "detail", "votes")
SEAL = "\n<!-- labinstruct export "


@dataclass(frozen=True)
class Export:
    folder: Path
    round: int
    dev_overall: Number
    dev_overall_at_start: Number
    is_best: bool
    """Whether dev chose this round."""
    comfyui: tuple[str, ...]
    """The files for ComfyUI, within the folder: none, or those of each expert."""


def export(run: RunFolder, out: Path | None, round_: int | None = None) -> Export:
    """Without `round_`, export the round that is best on dev."""
    if (record := run.record()) is None:
        raise InputError(f"{run.path} is not a run: it has no run.json. Name train's --out.")
    chosen, is_best = round_to_export(run, round_)
    split = None if run.skipped_test(chosen) else reported_split(run, (0, chosen))
    before, after = (each.views["pooled"].number() for each in _scores(run, chosen, "dev"))
    source = run.checkpoint(chosen)
    record = run.record(for_card_of=source) or record
    out = out or Path("checkpoints", f"{run.path.resolve().name}-{source.name}")
    frozen = _frozen_lora(record)
    converted = _for_comfyui(source, record, frozen)
    result = Export(out, chosen, after, before, is_best, tuple(converted))

    card = _model_card(run, record, result, split)
    if (out / WEIGHTS).exists() and adapter_fingerprint(out) == adapter_fingerprint(source):
        _complete(out, run, result, card, converted)
        _record_training(out, source, converted)
        return result
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise InputError(f"{out} already holds something else. Choose another --out.")
    files = [file.relative_to(source) for file in adapter_files(source)]
    with staged(out.absolute()) as stage:
        _complete(stage, run, result, card, converted)
        if frozen:
            frozen.copy_to(stage)
        for file in files:
            (stage / file).parent.mkdir(exist_ok=True)
            shutil.copyfile(source / file, stage / file)
        _record_training(stage, source, converted)
    return result


def _record_training(folder: Path, checkpoint: Path, converted: Iterable[str]) -> None:
    """Let each file of the adapter know what it was trained on, wherever it is copied."""
    history = history_of(checkpoint)
    own = [folder / name for name in converted if "-frozen" not in name]
    for file in (*adapter_files(folder), *own):
        history.stamp(file)


def caveats_on(run: RunFolder, export: Export) -> list[Caveat]:
    caveats = run.caveats(export.round)
    return caveats if export.is_best else [NOT_CHOSEN_BY_DEV, *caveats]


def _frozen_lora(record: RunRecord) -> FrozenLora | None:
    if FROZEN_LORA not in record.inputs:
        return None
    path = record.recipe.model_dump()["model"]["frozen_lora"]
    frozen = None
    with suppress(InputError):
        frozen = FrozenLora.find(path)
    if frozen is None or frozen.fingerprint != record.inputs[FROZEN_LORA]:
        raise InputError(
            f"The export needs the run's frozen LoRA, but {path} is gone or has changed. Put it "
            "back, or run `train` again with its new place as --model.frozen-lora."
        )
    return frozen


def _for_comfyui(
    checkpoint: Path, record: RunRecord, frozen: FrozenLora | None
) -> dict[str, bytes]:
    base = frozen.path if frozen else None
    contents = comfyui_files(checkpoint, record.family or "", base, record.renames_loras)
    return {
        f"comfyui/labinstruct-{checkpoint.name}{ending}.safetensors": content
        for ending, content in contents.items()
    }


def _complete(
    folder: Path, run: RunFolder, export: Export, card: str, converted: dict[str, bytes]
) -> None:
    """Write the card, the marks, and the files for ComfyUI that are missing."""
    _write_card(folder / "README.md", card)
    # An adapter that is named by its file has only the marks that lie beside that file.
    for marked in {folder, *((folder / name).parent for name in converted)}:
        if export.is_best:
            (marked / MARKS[NOT_CHOSEN_BY_DEV.kind]).unlink(missing_ok=True)
        for caveat in caveats_on(run, export):
            if caveat.kind in MARKS:
                mark(marked, reasons_in(run.path, caveat), caveat)
    for name, content in converted.items():
        if not (folder / name).exists():
            write_bytes(folder / name, content)


def _write_card(file: Path, card: str) -> None:
    """A card ends with its digest, so that a later export can tell whether it was edited."""
    found = file.read_text("utf-8", "replace") if file.exists() else card
    if found in (card, _sealed(found.rpartition(SEAL)[0])):
        write_text(file, _sealed(card))
    else:
        logger.warning(
            f"{file} may have been edited, and was kept. Delete it to have it written again."
        )


def _sealed(card: str) -> str:
    return f"{card}{SEAL}{digest(card)} -->\n"


def _model_card(run: RunFolder, record: RunRecord, export: Export, split: str | None) -> str:
    """`split` holds the test scores to show. It is None if the round has none yet."""
    recipe, model = record.recipe.model_dump(), full_name(record.recipe.model.path)
    revision, objective = record.resume_info.revision, recipe["train"]["objective"]
    table = record.settings_of(split or "dev")
    of_videos = {key: table.get(key) for key in GenerationSettings.model_fields}
    settings = GenerationSettings.model_validate(of_videos)
    usage = record.final_usage if split == FINAL else record.usage
    shown = _published_recipe(recipe, objective)
    if record.supervised:
        del shown["reward"]
    before, after = _scores(run, export.round, split) if split else (None, None)

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("labinstruct.report"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    templates.filters |= {"code": markdown_code, "text": markdown_text, "lines": printable_lines}
    card = templates.get_template("model_card.md.jinja").render(
        model=model,
        revision=None if is_folder(model) else revision,
        family=record.family,
        objective=record.objective,
        judge=shown["judge"]["model"],
        test_judge=shown["test_judge"]["model"] if record.has_another_test_judge else None,
        terms=None if record.supervised else _weighted_terms(shown["reward"]),
        clips="a model's best videos" if recipe["data"].get("clips") else "reference clips",
        by_steps=recipe["rollout"]["stepwise"],
        has_frozen_lora=FROZEN_LORA in record.inputs,
        lora=record.recipe.lora,
        usage=usage,
        candidates=table["candidates"] if table.get("stepwise") else None,
        planner=shown.get("planner", shown["judge"])["model"],
        settings=settings.of_videos(),
        training=tomli_w.dumps(shown),
        export=export,
        warnings=texts(caveats_on(run, export)),
        views={v: VIEW_TITLES[v] for v in shown_summaries(after.views)} if after else {},
        labelled=labelled,
        interval_note=INTERVAL_NOTE,
        before=before,
        after=after,
        dev_settings=describe_settings(record, "dev") if split == FINAL else None,
    )
    return card + "\n"


def _published_recipe(recipe: dict[str, Any], objective: str) -> dict[str, Any]:
    shown = {table: recipe[table] for table in (*SHOWN_TABLES, table_of_objective(objective))}
    shown["train"]["objective"] = without_folder(objective)
    for judge in filter(recipe.get, ("judge", "test_judge", "planner")):
        shown[judge] = {key: recipe[judge].get(key) for key in SHOWN_JUDGE_KEYS}
        if not (recipe[judge].get("base_url") or recipe[judge].get("serve")):
            shown[judge]["model"] = without_folder(recipe[judge]["model"])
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


def _scores(run: RunFolder, round_: int, split: str) -> list[EvalResult]:
    """Open a split before training and in a round, as `compare` would."""
    results = [open_round(run, each, Reader(), split) for each in (0, round_)]
    RANK.require_alike([(each.name, each.spec) for each in results], "Run `train` again.")
    return results
