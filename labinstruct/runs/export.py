"""Copy out the adapter that is best on dev, with a model card."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import tomli_w

from labinstruct.benchmark.contamination import carry_mark
from labinstruct.caveats import (
    texts,
)
from labinstruct.errors import InputError
from labinstruct.eval.report.document import Number
from labinstruct.eval.scoreboard import FORMAT
from labinstruct.eval.summary import INTERVAL_NOTE, VIEW_TITLES
from labinstruct.files import check_format, read_json, staged, write_text
from labinstruct.models.adapter_files import (
    WEIGHTS,
    adapter_files,
    adapter_fingerprint,
)
from labinstruct.models.hub import is_folder
from labinstruct.models.registry import full_name
from labinstruct.models.usage import usage_of_unrecorded_run
from labinstruct.runs.folder import RunFolder, best_round, dev_overalls

# What a card tells of the recipe. Cards get published, so it has no data folder or server in it.
SHOWN: dict[str, Any] = {
    **dict.fromkeys(("seed", "reward", "rollout", "grpo", "nft", "train"), True),
    "judge": {"model", "temperature", "reasoning_effort", "detail", "votes"},
}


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
    dev = dev_overalls(run)
    source = run.checkpoint(best)
    out = out or Path("checkpoints", f"{run.path.resolve().name}-{source.name}")
    result = Export(out, best, dev[best], dev[0])

    if (out / WEIGHTS).exists() and adapter_fingerprint(out) == adapter_fingerprint(source):
        return result
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise InputError(f"{out} already holds something else. Choose another --out.")
    files = [file.relative_to(source) for file in adapter_files(source)]
    model = full_name(record.recipe.model.path)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("labinstruct.runs"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    card = templates.get_template("model_card.md.jinja").render(
        recipe=record.recipe,
        model=model,
        usage=usage_of_unrecorded_run(source, model, record.begun.revision, record.recipe.eval),
        revision=None if is_folder(model) else record.begun.revision,
        settings=record.recipe.eval,
        training=tomli_w.dumps(record.recipe.model_dump(include=SHOWN, exclude_none=True)),
        export=result,
        warnings=texts(run.caveats(best)),
        views=VIEW_TITLES,
        overall=_overall,
        interval_note=INTERVAL_NOTE,
        before=_scores(run, 0, "test"),
        after=_scores(run, best, "test"),
    )
    with staged(out.absolute()) as stage:
        write_text(stage / "README.md", card + "\n")
        carry_mark(run.path, stage)
        for file in files:
            (stage / file).parent.mkdir(exist_ok=True)
            shutil.copyfile(source / file, stage / file)
    return result


def _scores(run: RunFolder, round_: int, split: str) -> Any:
    file = run.evaluation(round_, split) / "scores.json"
    scores = read_json(file)
    check_format(file, scores["format"], FORMAT)
    return scores


def _overall(scores: Any, view: str) -> Number:
    """A scores file need not have intervals."""
    intervals = scores.get("intervals", {}).get(view) or {}
    return Number((scores[view] or {}).get("overall"), intervals.get("overall"))
