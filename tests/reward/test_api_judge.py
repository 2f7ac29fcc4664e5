import json
import signal
import subprocess
import sys
import threading

import pytest

from tests.support.data import IDS, TASKS, edit_json, frame_number, judged, reply, write_video
from tests.support.server import DROP, JudgeServer, completion, error

KEY = "sk-test-0123456789"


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
        DROP,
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
    result = judge("--retries", 2)
    assert result.status == 1
    assert "Unjudged: t2_L2" in result.err
    assert judged(out) == ["t1_L1", "t3_L2"]
    assert len(server.requests) <= 2 + 3

    server.respond = healthy
    server.requests.clear()
    assert judge().status == 0
    assert [request.task for request in server.requests] == ["t2_L2"]
    assert sorted(path.name for path in out.glob("[!.]*")) == [f"{task}.json" for task in TASKS]


@pytest.mark.parametrize("fault", [DROP, error(429), error(503), completion(""), completion("{")])
def test_a_passing_fault_is_asked_again(judge, server, fault):
    server.respond = lambda _: fault if len(server.requests) == 1 else completion(reply())
    assert judge("--level", "L1").status == 0
    assert len(server.requests) == 2


def test_a_server_that_is_gone(judge, out):
    with JudgeServer() as gone:
        pass
    assert judge("--retries", "0", url=gone.url).status == 1
    assert judged(out) == []


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (error(401), "OPENAI_API_KEY"),
        ((400, [{"error": {"details": [{"reason": "API_KEY_INVALID"}]}}]), "OPENAI_API_KEY"),
        (error(429, type="insufficient_quota"), "quota"),
        (error(429, code="project_spend_limit_exceeded"), "quota"),
    ],
)
def test_a_wrong_key_or_an_empty_quota_stops_at_once(judge, server, fault, reason):
    server.respond = lambda _: fault
    result = judge("--concurrency", "1")
    assert result.status == 2
    assert reason in result.err
    assert len(server.requests) == 1


def test_a_servers_own_words_are_the_reason(judge, server):
    server.respond = lambda _: (400, {"detail": "At most 2 images"})
    assert "At most 2 images" in judge("--level", "L1").err


def test_a_time_out_is_asked_again(judge, server):
    second = threading.Event()

    def respond(_):
        if len(server.requests) == 1:
            second.wait(30)
            return DROP
        second.set()
        return completion(reply())

    server.respond = respond
    assert judge("--level", "L1", "--timeout", 0.3).status == 0
    assert len(server.requests) >= 2


@pytest.mark.parametrize("headers", [{"x-should-retry": "false"}, {"Retry-After": "3600"}])
def test_a_server_that_asks_for_no_retry_gets_none(judge, server, headers):
    server.respond, server.headers = lambda _: error(429), headers
    assert judge("--level", "L1").status == 1
    assert len(server.requests) == 1


def test_unusable_replies_are_paid_for_three_times_at_most(judge, server):
    server.respond = lambda _: completion("{")
    assert judge("--level", "L1", "--retries", 10).status == 1
    assert len(server.requests) == 3


def test_ctrl_c_keeps_the_answer_in_flight_and_asks_no_more(data, videos, out, server):
    asked, interrupted = threading.Event(), threading.Event()

    def respond(_):
        asked.set()
        interrupted.wait(60)
        return completion(reply())

    server.respond = respond
    places = ["--data", data, "--videos", videos, "--out", out, "--concurrency", "1"]
    command = ["-m", "labinstruct", "judge", *places, "--model", "vlm", "--base-url", server.url]
    with subprocess.Popen(
        [sys.executable, *command],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert asked.wait(60)
        process.send_signal(signal.SIGINT)
        assert "in flight" in process.stderr.readline()
        interrupted.set()
        assert process.wait(60) == 130
    assert judged(out) == [request.task for request in server.requests]
    assert len(server.requests) == 1


def test_a_prompt_file_is_filled_in_as_the_official_script_does(judge, server, tmp_path):
    lines = ["You judge.", "", "{{TASK_ID}} is {{TASK_LEVEL}}.", "{{QA_CHECKLIST_JSON}}", "End"]
    (tmp_path / "rules.txt").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert judge("--level", "L1", "--prompt-file", tmp_path / "rules.txt").status == 0
    [request] = server.requests
    assert request.body["messages"][0] == {"role": "system", "content": "You judge."}
    first, *checklist, last = request.text.split("\n")
    assert (first, last) == ("t1_L1 is L1.", "End")
    assert list(json.loads("".join(checklist))) == ["task_id", "task_level", "qa_items"]
    assert "its own --out" in judge().err


@pytest.mark.parametrize("text", ["One paragraph", "A\n\n{{QA_CHECKLIST_JSON}} {{SPEC_JSON}}"])
def test_a_wrong_prompt_file_is_named(judge, server, tmp_path, text):
    (tmp_path / "rules.txt").write_text(text)
    result = judge("--prompt-file", tmp_path / "rules.txt")
    assert (result.status, server.requests) == (2, [])
    assert "rules.txt" in result.err


@pytest.mark.parametrize("status", [200, 400, 401])
def test_the_key_reaches_the_server_and_nothing_else(judge, server, out, monkeypatch, status):
    monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\n")
    echo = reply()
    echo["qa_results"][0]["rationale"] = KEY
    server.respond = lambda _: completion(echo) if status == 200 else error(status, f"bad {KEY}")
    result = judge()
    assert server.requests[0].authorization == f"Bearer {KEY}"
    assert KEY not in result.out + result.err + "".join(
        p.read_text() for p in out.rglob("*") if p.is_file()
    )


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


def test_a_proxy_in_the_environment_is_not_used_for_this_machines_own_server(judge, monkeypatch):
    with JudgeServer() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/v1"))
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        assert (judge().status, proxy.requests) == (0, [])


def test_a_proxy_is_used_for_any_other_server(judge, server, monkeypatch):
    monkeypatch.setenv("http_proxy", server.url.removesuffix("/v1"))
    assert judge(url="http://judge.invalid/v1").status == 0
    assert len(server.requests) == 3
