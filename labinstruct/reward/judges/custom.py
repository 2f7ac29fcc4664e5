"""A user's own judge: load it from an import path, and check everything that it returns."""

import inspect
import logging
import math
from typing import Any

from labinstruct.data.task import Task
from labinstruct.errors import InputError, RunStopped
from labinstruct.llm.meter import Meter
from labinstruct.plugins import class_fingerprint, code_fingerprint, load_object, own_part
from labinstruct.reward.judges import CODE_OPTION, Identity, Judge, Metered
from labinstruct.reward.verdicts import Answer, JudgeError, Refusal, Verdict
from labinstruct.video.sampling import Frames

logger = logging.getLogger(__name__)

# The subject of error messages. The setting's name differs from one command to another.
SUBJECT = "The judge"


class CustomJudge:
    """Wraps a user's judge, so that a fault in it leaves one video unjudged and stops nothing."""

    def __init__(self, judge: Judge, identity: Identity) -> None:
        self._judge = judge
        self.identity = identity

    def answer(self, task: Task, frames: Frames) -> list[Answer]:
        try:
            return _checked_answers(self._judge.answer(task, frames), task)
        except (Exception, SystemExit) as error:
            # A judge that is built on ApiJudge still stops at a wrong key or a spending cap.
            if isinstance(self._judge, Metered) and isinstance(error, InputError | RunStopped):
                raise
            logger.debug(f"The judge {self.identity.model} failed on {task.id}.", exc_info=True)
            kind = Refusal if isinstance(error, Refusal) else JudgeError
            raise kind(f"{type(error).__name__}: {error}") from error

    def report_to(self, meter: Meter) -> None:
        if isinstance(self._judge, Metered):
            self._judge.report_to(meter)


def guarded(judge: Judge) -> Judge:
    """Wrap a user's judge object in CustomJudge. A built-in judge is returned as it is."""
    if type(judge).__module__.startswith("labinstruct."):
        return judge
    if inspect.isclass(judge):
        raise InputError(f"The judge is a class. Pass an instance: {judge.__name__}().")
    name = type(judge).__name__
    _require_answer_method(judge, name)
    identity = _identity_of(judge, name)
    code = identity.code + class_fingerprint(type(judge))
    return CustomJudge(judge, identity.model_copy(update={"code": code}))


def load_judge(path: str) -> CustomJudge:
    target = _load_target(path)
    judge = _instantiate(target, path) if inspect.isclass(target) else target
    identity = _identity_of(judge, path)
    declared = getattr(target, "identity", None)
    if isinstance(declared, Identity) and declared != identity:
        raise InputError(
            f"The judge {path} has the identity {declared} on its class, but {identity} on its "
            "instance. Set the identity in one place only."
        )
    return CustomJudge(judge, _with_code(identity, path))


def load_identity(path: str) -> Identity:
    """A class may load weights, so it is instantiated only if `identity` is no class attribute."""
    declared = getattr(_load_target(path), "identity", None)
    if isinstance(declared, Identity):
        return _with_code(declared, path)
    return load_judge(path).identity


def _load_target(path: str) -> Any:
    target = load_object(path, SUBJECT)
    _require_answer_method(target, path)
    if inspect.isclass(target) and not _accepts(target):
        raise InputError(
            f"The judge {path} is a class that needs arguments. Give them defaults, or create "
            "an instance in that module and name the instance."
        )
    return target


def _instantiate(judge_class: type, path: str) -> Any:
    try:
        return judge_class()
    except Exception as error:
        raise InputError(
            f"Creating the judge {path} failed with {type(error).__name__}: {error}. "
            "Run the command with --debug to see where."
        ) from error


def _require_answer_method(judge: Any, name: str) -> None:
    method = getattr(judge, "answer", None)
    is_unbound = inspect.isclass(judge) and inspect.isfunction(
        inspect.getattr_static(judge, "answer", None)
    )
    if not callable(method) or not _accepts(method, arguments=3 if is_unbound else 2):
        raise InputError(f"The judge {name} has no method answer(self, task, frames). Add it.")
    if inspect.iscoroutinefunction(method):
        raise InputError(
            f"The judge {name} has an async answer(), but judges are called from threads. "
            "Make it an ordinary method."
        )


def _accepts(function: Any, arguments: int = 0) -> bool:
    try:
        inspect.signature(function).bind(*range(arguments))
    except TypeError:
        return False
    except ValueError:  # compiled code has no signature to check
        pass
    return True


def _identity_of(judge: Any, name: str) -> Identity:
    identity = getattr(judge, "identity", None)
    if not isinstance(identity, Identity):
        raise InputError(
            f"The judge {name} has no attribute `identity` of the type "
            'labinstruct.reward.Identity. Add one, such as identity = Identity(model="my-judge").'
        )
    return identity


def _with_code(identity: Identity, path: str) -> Identity:
    """Add the code's fingerprint, so that edited code never reuses cached verdicts."""
    if CODE_OPTION in identity.options:
        raise InputError(
            f"The judge {path} has the option {CODE_OPTION!r} in its identity, but that name is "
            "reserved for the fingerprint of its code. Rename the option."
        )
    code = code_fingerprint(path, SUBJECT)
    options = identity.options | {CODE_OPTION: own_part(code)}
    return identity.model_copy(update={"options": options, "code": identity.code + code})


def _checked_answers(reply: Any, task: Task) -> list[Answer]:
    if not isinstance(reply, list | tuple) or not all(isinstance(a, Answer) for a in reply):
        raise TypeError(f"answer() must return a list of Answer, but it returned {reply!r:.80}")
    if [answer.item for answer in reply] != list(task.checklist):
        raise ValueError(
            f"answer() must return one Answer for each of the {len(task.checklist)} checklist "
            f"items, in their order, but its {len(reply)} answers do not match them"
        )
    # Scoring would count the string "yes" as a miss, and JSON cannot hold a NumPy number.
    return [
        Answer(item, Verdict(answer.verdict), _confidence(answer), str(answer.rationale or ""))
        for item, answer in zip(task.checklist, reply, strict=True)
    ]


def _confidence(answer: Answer) -> float | None:
    if answer.confidence is None:
        return None
    if not math.isfinite(answer.confidence):
        raise ValueError(f"the confidence for {answer.item.qa_id} is {answer.confidence}")
    return float(answer.confidence)
