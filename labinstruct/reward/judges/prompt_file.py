"""A prompt in the format of the official release's `rules/vlm_judge.txt`."""

import re
from pathlib import Path

from labinstruct.data.task import Task
from labinstruct.errors import InputError
from labinstruct.files import digest, read_text
from labinstruct.reward.judges.prompt import checklist_json

PLACEHOLDER = re.compile(r"\{\{([A-Z0-9_]+)\}\}")
PLACEHOLDERS = ("TASK_ID", "TASK_LEVEL", "QA_CHECKLIST_JSON", "GENERATED_VIDEO")
MARK = "file-"
BUILT_IN = "builtin"
"""In place of a file, it chooses labinstruct's own prompt."""
PAPERS_WORDS = "178d050da24b7df0"
VIDEO = "The {count} attached images: its frames from the start, in order, {fps:g} to a second."


class PromptFile:
    """The first paragraph is the system message. The rest follows the frames."""

    result_keys = ("qa_id", "verdict", "confidence", "rationale")

    def __init__(self, path: Path) -> None:
        self._paragraphs = re.split(r"\n\s*\n", read_text(path).strip(), maxsplit=1)
        if len(self._paragraphs) < 2 or "{{QA_CHECKLIST_JSON}}" not in self._paragraphs[1]:
            raise InputError(
                f"{path} is not a judge's prompt. It needs a first paragraph, an empty line, and "
                "then {{QA_CHECKLIST_JSON}}. Use the official data/rules/vlm_judge.txt."
            )
        if unknown := sorted(
            set(PLACEHOLDER.findall("".join(self._paragraphs))) - set(PLACEHOLDERS)
        ):
            raise InputError(
                f"{path} has the unknown placeholders {', '.join(unknown)}. "
                f"Use only {', '.join(PLACEHOLDERS)}."
            )
        self.fingerprint = MARK + digest(*self._paragraphs, VIDEO)
        words = re.findall(r"\w+", " ".join(self._paragraphs).casefold())
        self.is_papers = digest(*words) == PAPERS_WORDS

    def texts(self, task: Task, count: int, fps: float) -> tuple[str, str]:
        texts = (task.id, task.level, checklist_json(task), VIDEO.format(count=count, fps=fps))
        values = dict(zip(PLACEHOLDERS, texts, strict=True))
        system, user = (PLACEHOLDER.sub(lambda m: values[m[1]], p) for p in self._paragraphs)
        return system, user
