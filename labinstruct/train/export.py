"""Copy out the adapter that is best on dev, with a model card."""

import shutil
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path
from statistics import fmean
from typing import Any

import jinja2

from labinstruct.errors import InputError
from labinstruct.eval.scoreboard import FORMAT, VIEWS
from labinstruct.files import check_format, read_json, staged, write_text
from labinstruct.models.adapter_files import (
    WEIGHTS,
    adapter_family,
    adapter_files,
    adapter_fingerprint,
)
from labinstruct.models.catalogue import full_name
from labinstruct.train.run_folder import RunFolder


@dataclass(frozen=True)
class Export:
    folder: Path
    round: int
    dev_overall: float
    dev_overall_at_start: float


def export(run: RunFolder, out: Path | None) -> Export:
    if (record := run.record()) is None:
        raise InputError(f"{run.path} is not a run: it has no run.json. Name train's --out.")
    dev = _dev_overalls(run)
    if not (rounds := [n for n in dev if run.checkpoint(n).exists()]):
        raise InputError(f"{run.path} has no evaluated checkpoint yet. Let a round finish.")
    best = max(rounds, key=dev.__getitem__)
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
        loader=jinja2.PackageLoader("labinstruct.train"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    card = templates.get_template("model_card.md.jinja").render(
        recipe=record.recipe,
        model=model,
        family=adapter_family(source),
        hub_model=not Path(model).is_absolute(),
        settings=record.recipe.eval,
        export=result,
        two_experts=len(files) > 1,
        views=VIEWS,
        before=_scores(run, 0, "test"),
        after=_scores(run, best, "test"),
    )
    with staged(out.absolute()) as stage:
        write_text(stage / "README.md", card + "\n")
        for file in files:
            (stage / file).parent.mkdir(exist_ok=True)
            shutil.copyfile(source / file, stage / file)
    return result


def _dev_overalls(run: RunFolder) -> dict[int, float]:
    """On the tasks that every round has verdicts for, so that no round wins by a failure."""
    rounds = takewhile(lambda n: (run.evaluation(n, "test") / "scores.json").exists(), count())
    tasks = {n: _scores(run, n, "dev")["tasks"] for n in rounds}
    common = set.intersection(*map(set, tasks.values())) if tasks else set()
    if tasks and not common:
        raise InputError(f"No dev task of {run.path} was judged in every round. Run train again.")
    return {n: fmean(scores[task]["overall"] for task in common) for n, scores in tasks.items()}


def _scores(run: RunFolder, round_: int, split: str) -> Any:
    file = run.evaluation(round_, split) / "scores.json"
    scores = read_json(file)
    check_format(file, scores["format"], FORMAT)
    return scores
