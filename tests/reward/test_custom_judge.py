import json
import logging
from pathlib import Path

import pytest

import labinstruct.reward
from labinstruct import ChecklistReward, InputError, load_tasks
from labinstruct.reward import Answer, Identity, Refusal, Verdict
from labinstruct.reward.judges.settings import JudgeSettings
from tests.support.data import numbered_frames, write_video

EXAMPLE = Path(__file__).parents[2] / "examples" / "my_judge.py"
SOURCE = """
import sys
import numpy as np
from labinstruct import ApiJudge, InputError
from labinstruct.reward import Answer, Identity, Verdict

def throw(error):
    raise error

class Mine:
    identity = Identity(model="mine")

    def answer(self, task, frames):
        good = [Answer(item, Verdict.YES) for item in task.checklist]
        return {reply} if task.id == "t1_L1" else good

{more}
"""


@pytest.fixture
def judge_with(cli, data, videos, out, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*flags, model="mine.py:Mine", reply="good", more="", out=out):
        Path("mine.py").write_text(SOURCE.format(reply=reply, more=more))
        places = ["--data", data, "--videos", videos, "--out", out]
        return cli("judge", *places, "--model", model, "--json", *flags)

    return run


def stored(out):
    return json.loads((out / "t1_L1.json").read_text())


def test_the_example_passes_motion_and_fails_on_a_single_frame(cli, judge_with, data, videos, out):
    write_video(videos / "t3_L2" / "video.mp4", 4)
    result = judge_with(model=f"{EXAMPLE}:MyJudge")
    assert "too short" in result.json["unjudged"]["t3_L2"]
    scores = cli("score", "--data", data, "--verdicts", out, "--json").json
    assert scores["tasks"]["t1_L1"]["overall"] == 100


@pytest.mark.parametrize("model", ["mine.py:Mine", "mine.py:instance", "mine:Mine"])
def test_a_class_or_instance_in_a_file_or_module(judge_with, out, tmp_path, monkeypatch, model):
    monkeypatch.syspath_prepend(tmp_path)
    assert judge_with("--votes", 3, model=model, more="instance = Mine()").status == 0
    identity = JudgeSettings(model=model, votes=3).identity()
    assert stored(out)["judge"] == identity.model_dump()
    assert (identity.model, identity.votes, list(identity.options)) == ("mine", 3, ["code"])


def test_edited_code_never_reuses_verdicts_and_moved_code_does(judge_with, out, tmp_path):
    cache = ["--cache", tmp_path / "cache"]
    judge_with(*cache)
    assert judge_with(*cache, model=f"{tmp_path}/mine.py:Mine", more="# a comment").status == 0
    assert str(tmp_path) not in json.dumps(stored(out))

    edited = "[Answer(item, Verdict.NO) for item in task.checklist]"
    assert "its own --out" in judge_with(*cache, reply=edited).err
    judge_with(*cache, reply=edited, out=tmp_path / "other")
    assert stored(tmp_path / "other")["qa_results"][0]["verdict"] == "no"


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        ("1 / 0", "ZeroDivisionError: division by zero"),
        ("throw(InputError('no'))", "InputError: no"),
        ("sys.exit(3)", "SystemExit: 3"),
        ("None", "a list of Answer"),
        ("['yes'] * len(good)", "a list of Answer"),
        ("good[1:]", "one Answer for each"),
        ("good[::-1]", "one Answer for each"),
        ("[Answer(a.item, True) for a in good]", "not a valid Verdict"),
        ("[Answer(a.item, a.verdict, np.nan) for a in good]", "is nan"),
    ],
)
def test_a_fault_leaves_only_that_video_unjudged(judge_with, out, reply, reason):
    result = judge_with(reply=reply)
    assert result.status == 1
    assert list(result.json["unjudged"]) == ["t1_L1"]
    assert reason in result.json["unjudged"]["t1_L1"]
    assert not (out / "t1_L1.json").exists()


def test_a_verdict_as_text_and_a_numpy_confidence_are_understood(judge_with, out):
    judge_with(reply="[Answer(a.item, 'Yes', np.float32(0.5)) for a in good]")
    first = stored(out)["qa_results"][0]
    assert (first["verdict"], first["confidence"]) == ("yes", 0.5)


@pytest.mark.parametrize(
    ("model", "body", "message"),
    [
        ("absent.py:Mine", "pass", "no file absent.py"),
        ("absent.module:Mine", "pass", "ModuleNotFoundError"),
        ("mine.py:Other", "pass", "defines no Other"),
        ("mine.py:throw", "pass", "no method answer"),
        ("mine.py:Bad", "def answer(self, task): ...", "no method answer"),
        ("mine.py:Bad", "async def answer(self, task, frames): ...", "async"),
        ("mine.py:Bad", "identity = 'mine'", "`identity`"),
        ("mine.py:Bad", "identity = Identity(model='m', options={'code': 1})", "reserved"),
        ("mine.py:Bad", "def __init__(self, size): ...", "needs arguments"),
        ("mine.py:Bad", "def __init__(self): 1 / 0", "ZeroDivisionError"),
        ("mine.py:Bad", "def __init__(self): self.identity = Identity(model='b')", "one place"),
    ],
)
def test_what_is_no_judge_is_refused_by_name(judge_with, out, model, body, message):
    result = judge_with(model=model, more=f"class Bad(Mine):\n    {body}")
    assert result.status == 2
    assert message in result.err
    assert not list(out.glob("*.json"))


def test_a_dry_run_does_not_instantiate_the_class(judge_with):
    heavy = "class Heavy(Mine):\n    def __init__(self): 1 / 0"
    assert judge_with("--dry-run", model="mine.py:Heavy", more=heavy).status == 0


def test_a_judge_built_on_the_api_judge_keeps_the_spending_cap(judge_with, server):
    more = f"class Paid(ApiJudge): ...\npaid = Paid('vlm', '{server.url}')"
    result = judge_with("--max-total-tokens", 1, model="mine.py:paid", more=more)
    assert result.status == 1
    assert "max_total_tokens" in result.err
    assert server.requests == []


def test_a_judge_object_is_guarded_too(data, caplog):
    class Broken:
        identity = Identity(model="broken")

        def answer(self, task, frames):
            raise KeyError("lens")

    tasks, frames = load_tasks(data)[:1], [numbered_frames(17)]
    with caplog.at_level(logging.DEBUG, "labinstruct"):
        assert ChecklistReward(Broken())(tasks, frames, fps=16).failures == {0: "KeyError: 'lens'"}
    assert "Traceback" in caplog.text
    with pytest.raises(InputError, match="Pass an instance"):
        ChecklistReward(Broken)(tasks, frames, fps=16)


def test_a_judge_can_refuse_a_video(data):
    class Prudish:
        identity = Identity(model="prudish")

        def answer(self, task, frames):
            if len(frames.jpegs) == 1:
                raise Refusal("not this one")
            return [Answer(item, Verdict.NO) for item in task.checklist]

    videos = [numbered_frames(1), numbered_frames(2)]
    result = ChecklistReward(Prudish())(load_tasks(data)[:1] * 2, videos, fps=4)
    assert (result.rewards.tolist(), list(result.failures)) == ([0, 0], [0])


@pytest.mark.parametrize("name", ["sim", "sim-lenient", "sim-last-frame"])
def test_simulated_judges_open_by_name(name):
    settings = JudgeSettings(model=name)
    settings.check()
    assert settings.open().identity == settings.identity()
    assert (settings.identity().model, settings.identity().simulated) == (name, True)


def test_every_public_name_can_be_imported():
    names = labinstruct.reward.__all__
    assert [getattr(labinstruct.reward, name).__name__ for name in names] == names
