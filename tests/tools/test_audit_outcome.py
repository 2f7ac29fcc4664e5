"""An audit's figures and its outcome never rest on only the clips that were judged."""

from dataclasses import replace

import pytest

from labinstruct import load_tasks
from labinstruct.eval.result import EvalResult
from labinstruct.eval.samples import Sample
from labinstruct.reward.judges import Identity
from labinstruct.reward.verdicts import Answer, Failure, Verdict
from labinstruct.tools.audit.controls import CONTROLS
from labinstruct.tools.audit.results import AuditResults


@pytest.mark.parametrize(
    ("missed", "unjudged", "outcome"),
    [(1, 1, "passed"), (2, 1, "unfinished"), (0, 3, "unfinished"), (3, 5, "failed")],
)
def test_an_outcome_holds_whatever_the_unjudged_clips_would_get(data, missed, unjudged, outcome):
    tasks = [replace(load_tasks(data)[0], id=f"t{number}") for number in range(10)]

    def result(verdicts):
        outcomes = (
            [Answer(item, Verdict(each)) for item in tasks[0].checklist]
            if each
            else Failure("down")
            for each in verdicts
        )
        samples = [Sample(task, 1, each) for task, each in zip(tasks, outcomes, strict=True)]
        return EvalResult("clips", tasks, samples, [])

    variants = {name: result(["no"] * 10) for name in CONTROLS}
    variants |= {name: result(["yes"] * 10) for name in ("original", "repeat")}
    caught = 10 - missed - unjudged
    variants["cut"] = result(["no"] * caught + ["yes"] * missed + [None] * unjudged)
    document = AuditResults(variants, Identity(model="vlm"), {}).document()
    assert (document.json["outcome"], document.json["controls"]["cut"]["caught"]) == (outcome, None)
    assert str(document.tables[0].rows[3][1]) == f"{caught}0% to {10 - missed}0%"
