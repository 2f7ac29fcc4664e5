"""The audit's page: its tables, and the clips that fooled the judge."""

from pathlib import Path
from typing import Any

from labinstruct.audit.controls import CONTROLS
from labinstruct.audit.results import AuditResults, overall
from labinstruct.audit.run import ORIGINAL, AuditRun
from labinstruct.eval.report.pages import write_page
from labinstruct.eval.samples import Sample
from labinstruct.reward.scoring import missed


def write_audit_report(page: Path, audit: AuditRun, results: AuditResults, judge: str) -> None:
    def shown(variant: str, sample: Sample) -> dict[str, Any]:
        link = audit.video(variant, sample.task).relative_to(audit.out).as_posix()
        return {"link": link, "overall": overall(sample), "missed": missed(sample.answers)}

    fooling: dict[str, dict[str, Any]] = {}
    for name, control in CONTROLS.items():
        for original, corrupted in results.not_lower(name):
            title = f"{name}: {control.description}"
            fooling.setdefault(original.task.id, {})[title] = shown(name, corrupted)

    fooled, zeros = [], []
    for original in results.boards[ORIGINAL].samples:
        if original.task.id in fooling:
            clips = {ORIGINAL: shown(ORIGINAL, original)}
            if overall(original):
                fooled.append((original.task, clips | fooling[original.task.id]))
            else:
                zeros.append((original.task, clips))
    write_page(
        page,
        "audit.html.jinja",
        title=f"Audit of {judge}: {'failed' if results.faults else 'passed'}",
        document=results.document(),
        sections={
            "Clips that fooled the judge": fooled,
            "Originals that score 0, below which nothing can": zeros,
        },
    )
