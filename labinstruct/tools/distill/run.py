"""Test the base model, fine-tune it, and test the saved judge. A rerun skips finished work."""

import gc
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from labinstruct.errors import InputError, RunStopped
from labinstruct.files import digest, locked, staged, write_json, write_text
from labinstruct.migrations import DISTILLED_FORMAT
from labinstruct.progress import track
from labinstruct.report.document import Document
from labinstruct.reward.evaluator import Evaluator
from labinstruct.reward.judges.local import DISTILLED, Distilled, LocalJudge, check_local
from labinstruct.reward.judges.settings import CACHE
from labinstruct.reward.verdicts import Answer, Failure
from labinstruct.runs.folder import RunFolder
from labinstruct.tools.distill.agreement import agreement_with_teacher
from labinstruct.tools.distill.dataset import DistillDataset, Example
from labinstruct.tools.distill.settings import DistillSettings

logger = logging.getLogger(__name__)

DATASET, AGREEMENT = "dataset.jsonl", "agreement.json"


def distill(
    run: RunFolder,
    ratings: Sequence[Path],
    settings: DistillSettings,
    out: Path,
    audits: Sequence[Path] = (),
) -> Document:
    if Path(settings.model, "adapter_config.json").exists():
        raise InputError(f"--model {settings.model} is an adapter. Give a full base model.")
    if Path(settings.model, DISTILLED).exists():
        raise InputError(
            f"--model {settings.model} is a distilled judge, which may have learnt the videos that "
            "test the new one. Give its base model."
        )
    if Path(settings.model).is_dir():
        # The adapter stores this path, and must load from any working directory.
        settings = settings.model_copy(update={"model": str(Path(settings.model).resolve())})
    with locked(out):
        logger.info("Checking the rollouts against their verdicts.")
        dataset = DistillDataset.of(run, ratings, settings.limit, settings.seed, audits)
        return _distill(dataset, dataset.to_jsonl(run), settings, out)


def _distill(dataset: DistillDataset, jsonl: str, settings: DistillSettings, out: Path) -> Document:
    _refuse_other_content(out, jsonl, settings)
    check_local(settings.model)

    before = _verdicts(settings.model, dataset.unseen, out, InputError)
    if not (out / DISTILLED).exists():
        write_text(out / DATASET, jsonl)
        _train(dataset, settings, out, digest(jsonl, settings.model_dump_json()))
    after = _verdicts(str(out), dataset.unseen, out, RunStopped)
    document = agreement_with_teacher(dataset, {"before": before, "after": after})
    write_json(out / AGREEMENT, {"format": 1, **document.json})
    return document


def _train(dataset: DistillDataset, settings: DistillSettings, out: Path, origin: str) -> None:
    from labinstruct.tools.distill.training import fine_tune

    with staged(out / ".adapter") as stage:
        losses = fine_tune(dataset.training, settings, stage)
        for file in list(stage.iterdir()):
            file.replace(out / file.name)
    (out / ".adapter").rmdir()
    record: dict[str, Any] = {
        "format": DISTILLED_FORMAT,
        "origin": origin,
        "teacher": dataset.teacher.model_dump(),
        "settings": settings.model_dump(),
        "losses": losses,
    }
    # Written last, because this file marks the judge as complete.
    write_json(out / DISTILLED, record)


def _verdicts(
    model: str, examples: Sequence[Example], out: Path, error: type[Exception]
) -> list[list[Answer]]:
    """An agreement on only some of the test videos would not be the student's."""
    gc.collect()  # free the previous model, which may fill the GPU
    with Evaluator(LocalJudge(model), 1, cache=out / CACHE) as evaluator:
        pending = [evaluator.submit(example.task, example.video) for example in examples]
        verdicts = []
        for example, future in zip(examples, track(pending, "Testing"), strict=True):
            if isinstance(outcome := future.result(), Failure):
                raise error(
                    f"{model} could not judge the test video {example.video}: {outcome.reason}. "
                    "Remove the cause and run the command again, or choose another --model."
                )
            verdicts.append(outcome)
    return verdicts


def _refuse_other_content(out: Path, jsonl: str, settings: DistillSettings) -> None:
    if (out / DISTILLED).exists():
        record = Distilled.of(out)
        stated = record.settings.keys() | settings.model_fields_set
        if record.origin != digest(jsonl, settings.model_dump_json(include=stated)):
            raise InputError(
                f"{out} holds a judge trained with other data or settings. Choose another --out."
            )
    elif any(out.glob("[!.]*")) and not ((out / DATASET).exists() and (out / CACHE).exists()):
        raise InputError(f"{out} already holds other files. Choose another --out.")
