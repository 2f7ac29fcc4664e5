"""Dev chooses among the rounds on the same tasks, and passes over a round with an alarm."""

import pytest

from labinstruct import InputError
from labinstruct.runs.folder import RunFolder, best_round, round_to_export
from tests.support.data import edit_json, write_json

TASKS = "abcdef"


def run_with(folder, *rounds, alarms=(), stops=True):
    """Each round is the Overall of each task. None is unjudged."""
    run = RunFolder(folder)
    recipe = {"model": {"path": "base"}, "data": {"train": "train", "test": "test"}}
    recipe |= {"lora": {"rank": 4, "alpha": 4}, "train": {"objective": "grpo"}}
    recipe["alarm"] = {"stop": stops}
    write_json(run.record_file, {"id": "a", "recipe": recipe, "inputs": {}})
    for round_, overalls in enumerate(rounds):
        scores = dict(zip(TASKS, overalls, strict=True))
        tasks = {task: {"overall": score} for task, score in scores.items() if score is not None}
        unjudged = dict.fromkeys(scores.keys() - tasks.keys(), "no answer")
        saved = {"tasks": tasks, "unjudged": unjudged, "origin": {}, "caveats": []}
        write_json(run.evaluation(round_, "dev") / "scores.json", saved)
        if round_:
            run.checkpoint(round_).mkdir(parents=True)
        if round_ in alarms:
            run.alarm_file(round_).write_text("Alarm: the judges disagree.\n")
    return run


def test_no_round_wins_because_its_zeros_are_unjudged(tmp_path):
    run = run_with(tmp_path, [0] * 6, [0, 0, 60, 60, 60, 60], [None, None, 50, 50, 50, 50])
    assert best_round(run) == 1


def test_no_round_wins_because_one_of_its_samples_is_unjudged(tmp_path):
    run = run_with(tmp_path, [0] * 6, [50, 60, 60, 60, 60, 60], [100, 55, 55, 55, 55, 55])
    assert best_round(run) == 2
    scores = run.evaluation(2, "dev") / "scores.json"
    edit_json(scores, lambda saved: saved["unjudged"].update({"sample-2/a": "no answer"}))
    assert best_round(run) == 1


def test_too_few_shared_tasks_choose_nothing_but_a_round_can_be_named(tmp_path):
    run = run_with(tmp_path, [0] * 6, [None, None, 9, 9, 9, 9], [5, 5, None, 5, 5, 5])
    with pytest.raises(InputError, match="Only 3 of 6 tasks"):
        round_to_export(run, None)
    assert round_to_export(run, 2) == (2, False)


@pytest.mark.parametrize("stops", [True, False])
def test_a_round_with_an_alarm_is_neither_chosen_nor_exported(tmp_path, stops):
    run = run_with(tmp_path, [0] * 6, [10] * 6, [90] * 6, alarms=[2], stops=stops)
    assert round_to_export(run, None) == (1, True)
    with pytest.raises(InputError, match=r"judges disagree\. Name one of these rounds: 1\."):
        round_to_export(run, 2)


def test_if_every_round_has_an_alarm_only_a_run_that_ignores_it_has_a_choice(tmp_path):
    rounds = [0] * 6, [90] * 6
    with pytest.raises(InputError, match="judges disagree"):
        round_to_export(run_with(tmp_path / "stops", *rounds, alarms=[1]), None)
    assert best_round(run_with(tmp_path / "goes-on", *rounds, alarms=[1], stops=False)) == 1
