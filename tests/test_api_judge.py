import json

import pytest

from tests.support.data import IDS, edit_json, frame_number, reply, write_video
from tests.support.server import JudgeServer, completion, error

TASKS = ["t1_L1", "t2_L2", "t3_L2"]
KEY = "sk-test-0123456789"


@pytest.fixture
def videos(tmp_path):
    for task in TASKS:
        write_video(tmp_path / "videos" / task / "video.mp4")
    return tmp_path / "videos"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "verdicts"


@pytest.fixture
def judge(cli, data, videos, out, server):
    def run(*flags, model="vlm", url=server.url):
        places = ["--data", data, "--videos", videos, "--out", out]
        return cli("judge", *places, "--model", model, "--base-url", url, *flags)

    return run


def judged(out):
    return sorted(path.stem for path in out.glob("*.json"))


def test_one_request_per_video_with_frames_and_questions_alone(judge, server):
    assert judge().status == 0
    assert sorted(request.task for request in server.requests) == TASKS
    request = server.requests[0]
    assert list(map(frame_number, request.images)) == [1, 5, 9, 13]
    assert request.ids == IDS
    assert "red beaker" not in json.dumps(request.body)
    assert set(request.body) == {"model", "messages", "response_format"}


def test_the_judge_sees_what_the_frames_command_writes(cli, judge, server, videos, tmp_path):
    judge("--level", "L1", "--temperature", "0")
    cli("frames", videos / "t1_L1" / "video.mp4", "--out", tmp_path / "frames")
    [request] = server.requests
    assert request.jpegs == [path.read_bytes() for path in sorted(tmp_path.glob("frames/*.jpg"))]
    assert request.body["temperature"] == 0


def test_verdicts_are_saved_in_the_official_shape(judge, server, out):
    answer = reply(q03="No")
    answer["qa_results"][2] |= {"confidence": 0.8, "rationale": "没有 \ud83d", "importance": "low"}
    answer["qa_results"][3] |= {"confidence": "high", "rationale": None}
    answer["qa_results"].reverse()
    server.respond = lambda _: completion(f"Here it is:\n```json\n{json.dumps(answer)}\n```")
    assert judge().status == 0
    saved = json.loads((out / "t1_L1.json").read_bytes())
    expected = {"task_level": "L1", "judge_model": "vlm", "judge_fps": 4, "judge_frames": 4}
    assert saved.items() >= expected.items()
    assert [result["qa_id"] for result in saved["qa_results"]] == IDS
    expected = {"verdict": "no", "importance": "critical", "confidence": 0.8}
    assert saved["qa_results"][2].items() >= expected.items()


@pytest.mark.parametrize(
    "fault",
    [
        error(500),
        error(429),
        error(400, "At most 2 images"),
        completion(""),
        completion(None, refusal="I can't"),
        completion("I think so."),
        completion(reply(), finish_reason="length"),
        completion(reply(IDS[:-1])),
        completion(reply([*IDS, "q01"])),
        completion(reply(q02="perhaps")),
        (200, {"choices": []}),
        (200, b"<html>"),
    ],
)
def test_a_failure_costs_that_task_alone_and_a_rerun_picks_it_up(judge, server, out, fault):
    healthy = server.respond
    server.respond = lambda request: fault if request.task == "t2_L2" else healthy(request)
    result = judge()
    assert result.status == 1
    assert "Unjudged: t2_L2" in result.err
    assert judged(out) == ["t1_L1", "t3_L2"]
    assert len(server.requests) <= 2 + 3

    server.respond = healthy
    server.requests.clear()
    assert judge().status == 0
    assert [request.task for request in server.requests] == ["t2_L2"]
    assert sorted(path.name for path in out.iterdir()) == [f"{task}.json" for task in TASKS]


@pytest.mark.parametrize("fault", [error(503), completion("{")])
def test_a_passing_fault_is_asked_again(judge, server, fault):
    server.respond = lambda _: fault if len(server.requests) == 1 else completion(reply())
    assert judge("--level", "L1").status == 0
    assert len(server.requests) == 2


def test_a_server_that_is_gone(judge, out):
    with JudgeServer() as gone:
        pass
    assert judge("--retries", "0", url=gone.url).status == 1
    assert judged(out) == []


def test_a_wrong_key_stops_at_once(judge, server):
    server.respond = lambda _: error(401)
    result = judge("--concurrency", "1")
    assert result.status == 2
    assert "OPENAI_API_KEY" in result.err
    assert len(server.requests) == 1


@pytest.mark.parametrize("status", [200, 400, 401])
def test_the_key_reaches_the_server_and_nothing_else(judge, server, out, monkeypatch, status):
    monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\n")
    echo = reply()
    echo["qa_results"][0]["rationale"] = KEY
    server.respond = lambda _: completion(echo) if status == 200 else error(status, f"bad {KEY}")
    result = judge()
    assert server.requests[0].authorization == f"Bearer {KEY}"
    assert KEY not in result.out + result.err + "".join(p.read_text() for p in out.iterdir())


@pytest.mark.parametrize("form", ["{}?key=secret", "127.0.0.1", "http://me:secret@127.0.0.1/v1"])
def test_a_base_url_cannot_carry_a_key(judge, server, form):
    result = judge(url=form.format(server.url))
    assert result.status == 2
    assert "secret" not in result.err
    assert server.requests == []


def test_a_changed_video_or_checklist_is_judged_again(judge, server, data, videos, out):
    judge()
    write_video(videos / "t1_L1" / "video.mp4", frames=32)
    edit_json(data / "checklists/t3_L2_qa.json", lambda d: d["items"][0].update(question="New?"))
    server.requests.clear()
    assert judge().status == 0
    assert sorted(request.task for request in server.requests) == ["t1_L1", "t3_L2"]
    assert len(judged(out / "superseded")) == 2


def test_a_corrupt_video_does_not_keep_its_old_verdicts(cli, judge, data, videos, out):
    judge()
    (videos / "t1_L1" / "video.mp4").write_bytes(b"broken")
    assert judge().status == 1
    scores = cli("score", "--data", data, "--verdicts", out, "--json").json
    assert "cannot be read" in scores["unjudged"]["t1_L1"]


def test_another_judges_verdicts_are_not_overwritten(judge, server):
    judge()
    for result in (judge(model="other"), judge("--temperature", "1")):
        assert result.status == 2
        assert "its own --out" in result.err
    assert len(server.requests) == 3


def test_a_hosted_name_without_a_url_is_explained(cli, data, videos, out):
    result = cli("judge", "--data", data, "--videos", videos, "--out", out, "--model", "gpt-5")
    assert result.status == 2
    assert "base URL" in result.err
