import logging
import time
from email.utils import formatdate

import pytest

from labinstruct import ApiJudge, ChecklistReward, load_tasks
from labinstruct.liveness import made_progress
from labinstruct.llm.retries import RetryableError, RetryPolicy, retry_after
from tests.support.data import numbered_frames, reply
from tests.support.server import completion, error

KEY = "sk-test-0123456789"


def delays(policy, failure, **hooks):
    """The waits between the attempts of a request that always fails."""

    def request():
        raise failure

    slept = []
    with pytest.raises(type(failure)):
        policy.call(request, slept.append, **hooks)
    return slept


def test_the_delay_doubles_up_to_two_minutes():
    slept = delays(RetryPolicy(5, first_delay=20), RetryableError("busy"))
    for delay, longest in zip(slept, [20, 40, 80, 120, 120], strict=True):
        assert 0.75 * longest <= delay <= longest


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({"retry-after": "7"}, [7]),
        ({"retry-after": "7", "retry-after-ms": "250"}, [0.25]),
        ({"retry-after": formatdate(0, usegmt=True)}, [0]),
        ({"retry-after": "300"}, [300]),
        ({"retry-after": "601"}, []),
    ],
)
def test_the_server_decides_the_delay(headers, expected):
    busy = RetryableError("busy", retry_after=retry_after(headers))
    assert delays(RetryPolicy(1), busy) == expected


def test_other_errors_are_never_retried():
    assert delays(RetryPolicy(4), OSError("the disk is full")) == []


def test_a_rate_limit_pauses_other_requests_even_after_the_last_attempt():
    pauses = []
    limit = RetryableError("busy", retry_after=3, rate_limited=True)
    assert delays(RetryPolicy(1), limit, pause_all=pauses.append) == [3]
    assert pauses == [3, 3]


def test_a_429_holds_back_the_next_video(judge, server):
    arrivals = []

    def respond(_):
        arrivals.append(time.monotonic())
        return error(429) if len(arrivals) == 1 else completion(reply())

    server.respond, server.headers = respond, {"Retry-After": "0.4"}
    assert judge("--retries", 0, "--concurrency", 1).status == 1
    assert arrivals[1] - arrivals[0] >= 0.4


def test_a_waiting_request_is_not_taken_for_a_hang():
    assert RetryPolicy(0).call(lambda: [made_progress(), made_progress()]) == [True, True]


@pytest.mark.parametrize("fault", [error(503, f"bad {KEY}"), completion(None, refusal=KEY)])
def test_retries_are_logged_without_the_key(server, data, monkeypatch, caplog, fault):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    server.respond = lambda _: fault
    reward = ChecklistReward(ApiJudge("vlm", server.url, retries=2))
    with caplog.at_level(logging.DEBUG, "labinstruct"):
        reward(load_tasks(data)[:1], [numbered_frames(17)], fps=16)
    assert "Retry 2 of 2" in caplog.text
    assert "<key>" in caplog.text
    assert KEY not in caplog.text
