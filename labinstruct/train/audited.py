"""Say when the judge that gives the reward has not passed an audit."""

from pathlib import Path

from labinstruct.errors import InputError
from labinstruct.eval.audit_folder import AuditFolder, judge_fingerprint
from labinstruct.reward.judges.settings import JudgeSettings

EXACT_JUDGE = "sim"


def audit_warnings(settings: JudgeSettings, folder: str | None) -> list[str]:
    """An audit changes no result, so a missing or damaged one never stops a run."""
    if settings.kind == "simulated" and settings.model == EXACT_JUDGE and not folder:
        return []
    if reason := _why_not_passed(settings, folder):
        return [f"The judge has no passed audit, so the model may learn to fool it. {reason}"]
    return []


def _why_not_passed(settings: JudgeSettings, folder: str | None) -> str | None:
    if not folder:
        return "Run `labinstruct audit`, and set train.audit to its --out folder."
    try:
        record = AuditFolder(Path(folder)).record()
    except InputError as error:
        return f"train.audit cannot be read: {error}"
    if not record.passed:
        return f"It did not pass the audit in {folder}: {'; '.join(record.faults)}."
    if record.judge_fingerprint != judge_fingerprint(judge := settings.identity()):
        return f"The audit in {folder} is of {record.judge}, but the run's judge is {judge}."
    return None
