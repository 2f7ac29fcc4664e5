import logging
from pathlib import Path
from typing import Any

from labinstruct.cli.flags import LevelFlag, flags_for, judge_settings
from labinstruct.cli.printing import OutputFlags, list_unjudged, print_usage
from labinstruct.errors import InputError
from labinstruct.eval.judging import keeping_prompt
from labinstruct.files import locked, require_writable, write_json
from labinstruct.plugins import without_folder
from labinstruct.report.pages import REPORT, Owner, refuse_other_page
from labinstruct.reward.judges.served import serving
from labinstruct.reward.judges.settings import JudgeSettings
from labinstruct.tools.audit.report import write_audit_report
from labinstruct.tools.audit.results import AuditResults
from labinstruct.tools.audit.run import AuditRun

logger = logging.getLogger(__name__)

JudgeFlags: Any = flags_for(JudgeSettings, required="model")


def run(
    *,
    data: Path,
    out: Path,
    limit: int | None = None,
    level: LevelFlag = None,
    output: OutputFlags,
    judge: JudgeFlags,
) -> int:
    """Test a judge on corrupted reference clips before you train with it.

    Args:
        data: A data folder that has reference clips in video_clips/.
        out: The folder for the corrupted clips, their verdicts, audit.json and report.html.
        limit: Maximum number of clips, taken from both levels. Each clip is judged ten times.
        level: Use only the tasks of this level: L1 or L2.
    """
    if limit is not None and limit < 1:
        raise InputError(f"--limit is {limit}. Use 1 or more.")
    audit = AuditRun.of(data, out, level, limit)
    settings = keeping_prompt(judge_settings(judge), out.glob("*/verdicts"))
    settings = settings.for_tasks(data, audit.tasks)
    name = without_folder(settings.model) if settings.kind == "custom" else settings.model
    with locked(out):
        audit.refuse_other_judges(settings.identity())
        refuse_other_page(page := out / REPORT, Owner.AUDIT)
        require_writable(out)
        with serving([settings], out), settings.evaluator(settings.open(), out) as evaluator:
            results = AuditResults(audit.run(evaluator), evaluator.identity, audit.borrowed_from)

        document = results.document()
        write_json(audit.folder.record_file, document.json)
        write_audit_report(page, audit.folder, results, name)
    output.show(document)
    print_usage(settings, out)
    logger.info(f"Report: {page}")
    if not results.faults:
        logger.info(f"To train with this judge, pass --train.audit {out}.")
    return list_unjudged(results.unjudged)
