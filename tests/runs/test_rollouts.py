"""What a run stores about its rollouts, and how `explain` and `report` show them."""

import json
import shutil
from statistics import fmean, pstdev

import pytest

from labinstruct.data.folder import load_tasks
from labinstruct.files import locked
from labinstruct.reward.judges import Identity
from labinstruct.reward.terms import Reward
from labinstruct.reward.verdict_files import VerdictFile
from labinstruct.reward.verdicts import Answer, Failure, Verdict
from labinstruct.runs.rewards_file import StoredGroup, write_rewards
from labinstruct.video.sampling import sample
from tests.support.data import write_video
from tests.support.made_up_runs import write_run
from tests.support.reports import linked_videos, text_of
from tests.support.results import NAMES, write_benchmark

SAID = "<script>=no()</script>"


@pytest.fixture
def kept(tmp_path, monkeypatch):
    """Three steps of one group. Its first video misses two items, its second one, and its third
    is unjudged. The advantages are not those that the rewards would give."""
    monkeypatch.chdir(tmp_path)
    tasks = load_tasks(write_benchmark(tmp_path / "data"))
    run = write_run(tmp_path / "run", [])
    for step, task in enumerate([tasks[0], tasks[1], tasks[6]], 1):
        folder = tmp_path / f"run/rollouts/round-0001/step-{step:05}/group-000" / task.id
        for member, misses in enumerate([("q01", "q02"), ("q02",)]):
            verdicts = dict.fromkeys(misses, Verdict.NO)
            answers = [
                Answer(i, verdicts.get(i.qa_id, Verdict.YES), 1, SAID) for i in task.checklist
            ]
            video = write_video(folder / f"{member:03}.mp4", frames=2)
            file = VerdictFile(video.with_suffix(".json"), task)
            file.write(answers, Identity(model="vlm"), sample(video))
        VerdictFile(folder / "002.json", task).write_failure(failure := Failure("timed out"))
        rewards = [Reward(0.1, {}), Reward(0.9, {}), failure]
        write_rewards(folder.parents[1], [StoredGroup.of(task, rewards, [-0.25, 3.5, None])])
    return run / "rollouts"


def test_explain_shows_the_stored_advantages_and_what_each_video_missed(cli, kept, tmp_path):
    shutil.rmtree(tmp_path / "data")
    group, *_ = cli("explain", kept, "--json").json["groups"]
    assert (group["step"], group["task"], group["instruction"]) == (1, NAMES[0], "Do task 001.")
    assert [
        (v["reward"], v["advantage"], [item["qa_id"] for item in v["missed"]], v["failure"])
        for v in group["videos"]
    ] == [
        (0.9, 3.5, ["q02"], None),
        (0.1, -0.25, ["q01", "q02"], None),
        (None, None, [], "timed out"),
    ]
    markdown = cli("explain", kept, "--format", "markdown").out
    assert "| 000.mp4 | -0.25 | 0.100 | 0.0 | q01, q02 |" in markdown
    assert "| q01 (standard) | 1/2 | Q1? |" in markdown
    assert len(cli("explain", kept, "--format", "csv").out.splitlines()) == 1 + 9


@pytest.mark.parametrize(
    ("words", "steps"),
    [
        ("run/rollouts/", [1, 2, 3]),
        ("run/rollouts --groups 2", [1, 3]),
        ("run/rollouts --task 2", [2]),
        ("run/rollouts --level l2", [3]),
        ("run/rollouts/round-0001/step-00002", [2]),
        (f"run/rollouts/round-0001/step-00002/group-000/{NAMES[1]}", [2]),
        ("run/rollouts --groups 0", None),
        ("run/rollouts --task 9", None),
        ("run/rollouts/round-0002", None),
    ],
)
def test_groups_are_chosen_by_folder_task_and_number(cli, kept, words, steps):
    result = cli("explain", *words.split(), "--json")
    assert result.status == (0 if steps else 2)
    if steps:
        assert [group["step"] for group in result.json["groups"]] == steps


def test_a_step_without_a_record_opens_and_invents_no_advantage(cli, kept):
    (kept / "round-0001/step-00001/rewards.json").unlink()
    result = cli("explain", kept, "--json")
    group, *_ = result.json["groups"]
    assert [(v["advantage"], v["overall"] == 0) for v in group["videos"][:2]] == [
        (None, False),
        (None, True),
    ]
    assert (group["instruction"], "were not recorded" in result.out) == ("Do task 001.", True)


def test_the_page_of_rollouts_can_be_written_while_the_run_trains(cli, kept, tmp_path):
    with locked(kept.parent):
        assert cli("report", kept).out == f"{kept / 'report.html'}\n"
    text = text_of(kept / "report.html")
    assert "001.mp4 Advantage +3.50 Reward 0.900" in text
    assert f"Every video missed: Q2? q02 · supplementary 001.mp4, 000.mp4: No. {SAID}" in text
    assert (text.count(SAID), text.count("No reward: timed out")) == (6, 3)
    assert linked_videos(kept / "report.html") == set(kept.rglob("*.mp4"))

    assert cli("report", kept, "--tasks", "1,2", "--out", "sent").status == 0
    assert {video.parent.name for video in linked_videos(tmp_path / "sent/report.html")} == {
        "report_videos"
    }
    assert cli("report", kept, "run").status == 2


@pytest.mark.thorough
def test_a_step_stores_the_rewards_and_advantages_that_its_update_used(train, run, monkeypatch):
    from labinstruct.train.update import Updater

    used, update = [], Updater.update

    def watched(self, step, rollouts, advantages):
        used.extend(advantages)
        return update(self, step, rollouts, advantages)

    monkeypatch.setattr(Updater, "update", watched)
    assert train("--train.steps-per-round", 1, "--rollout.keep-groups", 1).status == 0
    file = run.path / "rollouts/round-0001/step-00001/rewards.json"
    groups = [group["videos"] for group in json.loads(file.read_bytes())["groups"]]
    assert [[video["advantage"] for video in group] for group in groups] == used
    rewards, [step] = [[video["reward"] for video in group] for group in groups], run.steps
    assert fmean(map(fmean, rewards)) == pytest.approx(step["train/reward"])
    assert fmean(map(pstdev, rewards)) == pytest.approx(step["train/reward_std"])
    assert step["time/gpus"] == 0
