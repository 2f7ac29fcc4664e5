"""The audit's page: its tables, and the clips that fooled the judge."""

from pathlib import Path
from typing import Any

from labinstruct.audit.controls import CONTROLS
from labinstruct.audit.findings import Findings, overall
from labinstruct.audit.trial import ORIGINAL, Trial
from labinstruct.eval.report.pages import write_page
from labinstruct.eval.samples import Sample
from labinstruct.reward.scoring import missed


def write_audit_report(page: Path, trial: Trial, findings: Findings, judge: str) -> None:
    def shown(variant: str, sample: Sample) -> dict[str, Any]:
        link = trial.video(variant, sample.task).relative_to(trial.out).as_posix()
        return {"link": link, "overall": overall(sample), "missed": missed(sample.answers)}

    fooling: dict[str, dict[str, Any]] = {}
    for name, control in CONTROLS.items():
        for original, spoiled in findings.not_lower(name):
            title = f"{name}: {control.description}"
            fooling.setdefault(original.task.id, {})[title] = shown(name, spoiled)

    fooled, zeros = [], []
    for original in findings.boards[ORIGINAL].samples:
        if original.task.id in fooling:
            clips = {ORIGINAL: shown(ORIGINAL, original)}
            if overall(original):
                fooled.append((original.task, clips | fooling[original.task.id]))
            else:
                zeros.append((original.task, clips))
    write_page(
        page,
        "audit.html.jinja",
        title=f"Audit of {judge}: {'failed' if findings.faults else 'passed'}",
        document=findings.document(),
        sections={
            "Clips that fooled the judge": fooled,
            "Originals that score 0, below which nothing can": zeros,
        },
    )
