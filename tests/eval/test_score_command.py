import pytest

from labinstruct import load_tasks
from tests.support.data import IDS, edit_json, reply, write_json

ONE_CRITICAL_MISS = 100 * 0.5**0.25 / 2


@pytest.fixture
def verdicts(tmp_path):
    folder = tmp_path / "verdicts"
    write_json(folder / "t1_L1.json", reply())
    write_json(folder / "t2_L2.json", reply(q03="no"))
    write_json(folder / "t3_L2.json", reply(q07="no"))
    return folder


@pytest.fixture
def score(cli, data, verdicts):
    return lambda *flags: cli("score", "--data", data, "--verdicts", verdicts, *flags)


def test_pooled_is_the_mean_over_tasks_not_over_levels(score):
    result = score("--json")
    scores = result.json
    assert result.status == 0
    assert scores["coverage"] == {"judged": 3, "total": 3}
    assert scores["L1"]["overall"] == 100
    assert scores["L2"]["overall"] == pytest.approx(ONE_CRITICAL_MISS / 2)
    assert scores["pooled"]["overall"] == pytest.approx((100 + ONE_CRITICAL_MISS) / 3)
    assert scores["tasks"]["t3_L2"] == {
        "object_consistency": 100,
        "action_fidelity": 100,
        "state_correctness": 100,
        "physical_plausibility": 100,
        "core": 100,
        "completion": 100,
        "scene_gate": 100,
        "safety_gate": 0,
        "overall": 0,
    }


def test_the_table_shows_metrics_and_coverage(score):
    rows = [line.split() for line in score().out.splitlines()]
    assert ["Overall", "100.0", "21.0", "47.3"] in rows
    assert ["Tasks", "judged", "1/1", "2/2", "3/3"] in rows


@pytest.mark.parametrize("document", [None, reply(IDS[:-1]), reply([*IDS, "q99"])])
def test_an_unjudged_task_is_left_out_and_never_a_zero(score, verdicts, document):
    (verdicts / "t1_L1.json").unlink()
    if document:
        write_json(verdicts / "t1_L1.json", document)
    result = score("--json")
    assert result.status == 1
    assert "t1_L1" in result.err
    assert result.json["coverage"] == {"judged": 2, "total": 3}
    assert result.json["L1"] is None
    assert result.json["pooled"] == result.json["L2"]


def test_dimension_and_importance_come_from_the_checklist(score, verdicts):
    clean = score("--json").json
    claim = {"dimension": "Visual Safety", "importance": "supplementary"}
    edit_json(verdicts / "t2_L2.json", lambda d: d["qa_results"][2].update(claim))
    assert score("--json").json == clean


def test_verdicts_as_people_type_them(score, verdicts):
    typed = reply(reversed([id_.upper() for id_ in IDS]), Q03=" Unjudgable", Q01="YES ")
    write_json(verdicts / "t2_L2.json", typed)
    assert score("--json").json["tasks"]["t2_L2"]["overall"] == pytest.approx(ONE_CRITICAL_MISS)


def test_a_verdict_on_another_wording_is_not_scored(score, verdicts):
    edit_json(verdicts / "t1_L1.json", lambda d: d["qa_results"][0].update(question="Is it blue?"))
    assert "q01 was reworded" in score("--json").json["unjudged"]["t1_L1"]


@pytest.mark.parametrize(
    "document",
    [
        reply(q01="maybe"),
        reply([*IDS, "q01"]),
        reply() | {"task_id": "t2_L2"},
        reply() | {"format": 99},
        [],
    ],
)
def test_a_wrong_verdict_file_is_named(score, verdicts, document):
    write_json(verdicts / "t1_L1.json", document)
    result = score("--json")
    assert (result.status, result.out) == (2, "")
    assert "t1_L1.json" in result.err


@pytest.mark.parametrize(("first", "status"), [("no", 2), ("yes", 0)])
def test_two_values_for_one_key_are_refused_if_they_differ(score, verdicts, first, status):
    file = verdicts / "t1_L1.json"
    file.write_text(file.read_text().replace('"verdict"', f'"verdict": "{first}", "verdict"', 1))
    result = score()
    assert result.status == status
    if status:
        assert "t1_L1.json" in result.err
        assert "'verdict' is given twice" in result.err


def test_mixed_judges_are_refused(score, verdicts):
    write_json(verdicts / "t1_L1.json", reply() | {"judge_model": "[bold]other"})
    result = score()
    assert (result.status, "[bold]other, so one score cannot mix" in result.err) == (2, True)


def test_a_folder_without_verdicts_is_bad_input(cli, data):
    assert cli("score", "--data", data, "--verdicts", data).status == 2


def test_an_official_task(cli, official, tmp_path):
    task = load_tasks(official)[0]
    ids = [item.qa_id for item in task.checklist]
    write_json(tmp_path / f"{task.id}.json", reply(ids, q07="no", q08="unjudgeable"))
    result = cli("score", "--data", official, "--verdicts", tmp_path, "--level", "L1", "--json")
    assert result.json["pooled"]["overall"] == pytest.approx(37.99, abs=0.01)
