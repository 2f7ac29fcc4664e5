"""The user's copy of the drafting prompts in the official release's `data/rules/`."""

from collections.abc import Mapping
from pathlib import Path

from labinstruct.data.task import Dimension, Importance, Level
from labinstruct.errors import InputError
from labinstruct.files import digest, read_text
from labinstruct.reward.judges.prompt_file import PLACEHOLDER
from labinstruct.tools.author import prompts
from labinstruct.tools.author.inputs import TaskInput

SPEC_FILES = {level: f"{level}_vlm_annotation.txt" for level in Level}
CHECKLIST_FILE = "qa_generation.txt"
SPEC_KEYS = ("TASK_ID", "VERB", "TASK", "CATEGORY", "DOMAIN", "DURATION")
CHECKLIST_KEYS = (
    *("TASK_ID", "TASK_LEVEL", "MIN_QAS", "MAX_QAS"),
    *("DIMENSIONS", "IMPORTANCE_LEVELS", "TEXT_INSTRUCTION"),
)
# The prompts only echo the id. The real one would keep equal requests from sharing the cache.
TASK_ID = "task"
NOT_GIVEN = "not given"
VIDEO = "\n\nThe attached images are the clip's frames, in order."


class OfficialPrompts:
    def __init__(self, folder: Path) -> None:
        self._specs = {
            level: _read(folder / name, SPEC_KEYS, "prompt_for_gen")
            for level, name in SPEC_FILES.items()
        }
        self._checklist = _read(folder / CHECKLIST_FILE, CHECKLIST_KEYS, "{{TEXT_INSTRUCTION}}")
        self.fingerprint = digest(*self._specs.values(), self._checklist)

    def spec(self, task_input: TaskInput, level: Level) -> str:
        work = task_input.note or task_input.instruction or NOT_GIVEN
        values = {
            "TASK_ID": TASK_ID,
            "VERB": work,
            "TASK": work,
            "CATEGORY": task_input.discipline or NOT_GIVEN,
            "DOMAIN": task_input.domain or prompts.ANY_DOMAIN,
            "DURATION": f"{task_input.seconds:.1f}",
        }
        return _filled(self._specs[level], values) + VIDEO

    def checklist(self, instruction: str, level: Level, least: int, most: int) -> str:
        values = {
            "TASK_ID": TASK_ID,
            "TASK_LEVEL": level,
            "MIN_QAS": str(least),
            "MAX_QAS": str(most),
            "DIMENSIONS": "\n".join(f"- {name}" for name in Dimension),
            "IMPORTANCE_LEVELS": "\n".join(f"- {name}" for name in Importance),
            "TEXT_INSTRUCTION": instruction,
        }
        return _filled(self._checklist, values)


def _read(path: Path, placeholders: tuple[str, ...], needed: str) -> str:
    if not path.is_file() or needed not in (text := read_text(path).strip()):
        raise InputError(
            f"{path} is missing, or does not contain {needed}. For --prompts, name your copy of "
            "the official release's folder data/rules."
        )
    if unknown := sorted(set(PLACEHOLDER.findall(text)) - set(placeholders)):
        raise InputError(
            f"{path} has the unknown placeholders {', '.join(unknown)}. "
            f"Use only {', '.join(placeholders)}."
        )
    return text


def _filled(template: str, values: Mapping[str, str]) -> str:
    return PLACEHOLDER.sub(lambda found: values[found[1]], template)
