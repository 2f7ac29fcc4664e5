"""Write the audit's HTML page: its tables, and the corrupted clips that were not caught."""

from pathlib import Path
from typing import Any

from labinstruct.eval.audit_folder import ORIGINAL, AuditFolder
from labinstruct.eval.samples import Sample
from labinstruct.report.pages import write_page
from labinstruct.reward.scoring import missed
from labinstruct.tools.audit.controls import CONTROLS
from labinstruct.tools.audit.results import AuditResults, overall


def write_audit_report(page: Path, audit: AuditFolder, results: AuditResults, judge: str) -> None:
    def card(variant: str, sample: Sample) -> dict[str, Any]:
        link = audit.video(variant, sample.task.id).relative_to(audit.path).as_posix()
        return {"link": link, "overall": overall(sample), "missed": missed(sample.answers)}

    not_caught: dict[str, dict[str, Any]] = {}
    for name, control in CONTROLS.items():
        for original, corrupted in results.not_lower(name):
            title = f"{name}: {control.description}"
            not_caught.setdefault(original.task.id, {})[title] = card(name, corrupted)

    missed_cases, zero_cases = [], []
    for original in results.variants[ORIGINAL].samples:
        if original.task.id in not_caught:
            clips = {ORIGINAL: card(ORIGINAL, original)}
            if overall(original):
                missed_cases.append((original.task, clips | not_caught[original.task.id]))
            else:
                zero_cases.append((original.task, clips))
    write_page(
        page,
        "audit.html.jinja",
        title=f"Audit of {judge}: {results.outcome}",
        is_unfinished=bool(results.shortfall),
        document=results.document(),
        sections={
            "Corrupted clips that the judge did not catch": missed_cases,
            "Originals that score 0, so that no corrupted clip can score lower": zero_cases,
        },
    )
