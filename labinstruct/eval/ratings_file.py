"""Read ratings.json, in which the benchmark's official survey page saves human ratings.

The file holds answers by task, then by model, then by checklist item.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from labinstruct.data.task import Task
from labinstruct.errors import InputError
from labinstruct.eval.result import EvalResult
from labinstruct.eval.samples import Sample
from labinstruct.files import read_json
from labinstruct.reward.evaluator import Outcome
from labinstruct.reward.judges import Identity
from labinstruct.reward.verdict_files import Stored
from labinstruct.reward.verdicts import Failure
from labinstruct.schema import fold, validate

HUMAN = Identity(model="human")


def read_ratings(path: Path, tasks: Sequence[Task]) -> list[EvalResult]:
    """Return a result for each model. A video with an unanswered item is unjudged."""
    by_task = _table(read_json(path), path)
    rated = {t.id: _table(by_task.get(fold(t.id), ("", {}))[1], f"{path}, {t.id}") for t in tasks}
    names = {key: name for models in rated.values() for key, (name, _) in models.items()}
    if not names:
        raise InputError(
            f"{path} has no ratings of these tasks, such as {tasks[0].id}. Check --data."
        )

    def sample(task: Task, key: str) -> Sample:
        _, answers = rated[task.id].get(key, ("", {}))
        outcome = _outcome(task, answers, f"{path}, {task.id}, {names[key]}")
        return Sample(task, 1, outcome, was_asked=bool(answers))

    return [
        EvalResult(name, tasks, [sample(task, key) for task in tasks], [HUMAN])
        for key, name in names.items()
    ]


def _outcome(task: Task, answers: Any, where: str) -> Outcome:
    results = []
    for qa_id, answer in _table(answers, where).values():
        if isinstance(answer, dict):  # the survey page's other form has a plain string
            _, answer = _table(answer, where).get("answer", ("", None))
        if answer not in (None, ""):
            results.append({"qa_id": qa_id, "verdict": answer})
    if not results:
        return Failure("not rated")
    return validate(Stored, {"qa_results": results}, where).answers_to(task)


def _table(document: Any, where: object) -> dict[str, tuple[str, Any]]:
    """Map each normalised key to the key as it was written and its value."""
    if not isinstance(document, dict):
        raise InputError(
            f"{where}: ratings must have the form {{task: {{model: {{qa_id: ...}}}}}}."
        )
    table = {fold(key): (key.strip(), value) for key, value in document.items()}
    if len(table) < len(document):
        raise InputError(f"{where}: a key is given twice, in different spellings. Remove one.")
    return table
