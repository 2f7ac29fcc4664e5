"""Check that the judge that gives the reward has passed the audit that a recipe names."""

from pathlib import Path

from labinstruct.errors import InputError
from labinstruct.eval.audit_folder import AuditFolder
from labinstruct.files import read_json
from labinstruct.reward.judges.settings import JudgeSettings
from labinstruct.runs.diagnosis import Finding

REMEDY = "Set judge.model to a judge that passes `labinstruct audit`, and train.audit to its --out."


def failed_audit(settings: JudgeSettings, folder: str | None) -> Finding | None:
    reason = _why_not_passed(settings, folder) if folder else _why_not_learnt(settings.model)
    return Finding("stop.failed_audit", reason, REMEDY) if reason else None


def _why_not_learnt(model: str) -> str | None:
    """`distill` tests its student, and keeps the result beside it."""
    file = Path(model, "agreement.json")
    if file.is_file() and read_json(file).get("beats_baselines") is False:
        return f"The distilled judge {model} does no better than answers that ignore the video."
    return None


def _why_not_passed(settings: JudgeSettings, folder: str) -> str | None:
    try:
        record = AuditFolder(Path(folder)).record()
    except InputError as error:
        return f"train.audit cannot be read: {error}"
    if not record.passed:
        return f"The judge did not pass the audit in {folder}: {'; '.join(record.faults)}."
    if not record.is_of(judge := settings.identity()):
        if str(record.judge) == str(judge):
            return f"The audit in {folder} was judged by {record.judge.why_not(judge)}."
        return f"The audit in {folder} is of {record.judge}, but the run's judge is {judge}."
    return None
