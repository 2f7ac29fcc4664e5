"""The replies of real servers, in the shapes that their documentation and their users report."""

import json
import math
from dataclasses import dataclass, field

import pytest

from labinstruct import ApiJudge, ChecklistReward, InputError, load_tasks
from labinstruct.llm.meter import Meter
from tests.support.data import TASKS, judged, numbered_frames, reply
from tests.support.server import DROP, JudgeServer, completion, error

KEY = "sk-test-0123456789"
ANSWER = json.dumps(reply(q05="no"))
DRAFT = json.dumps(reply(q03="no"))  # its Overall is 0, so scoring it would show
FRAGMENT = 'Each is like {"qa_id": "q01"}.'


@dataclass
class Case:
    """What the server always sends, and what must follow from it."""

    response: tuple
    outcome: str
    """judged, unjudged, or stops."""
    words: str = ""
    """Part of the reason that the user is given."""
    requests: int = 1
    first_wait: float | None = None
    headers: dict = field(default_factory=dict)


def understood(content, **message):
    return Case(completion(content, **message), "judged")


def unusable(response, words):
    return Case(response, "unjudged", words, requests=3)


def waited_for(response, words, first_wait=None, **headers):
    return Case(response, "unjudged", words, 13, first_wait, headers)


def choice(**fields):
    return 200, {"choices": [fields]}


def gemini(status, message, *details):
    return status, [{"error": {"code": status, "message": message, "details": list(details)}}]


def text(content):
    return {"type": "text", "text": content}


THINKING_PART = {"type": "thinking", "thinking": [text(DRAFT)]}
RETRY_INFO = {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "41s"}
DAILY_QUOTA = {"violations": [{"quotaId": "GenerateRequestsPerDayPerProjectPerModel-FreeTier"}]}
FILTERED = {"violence": {"filtered": True, "severity": "medium"}}
MODERATION = {"reasons": ["violence"], "flagged_input": "Is q01 met?"}

CASES = {
    "OpenAI: an answer": understood(ANSWER, refusal=None, annotations=[]),
    "OpenAI: a refusal": unusable(completion(None, refusal="I can't help"), "I can't help"),
    "OpenAI: reasoning used all tokens": unusable(
        completion("", "length"), "max_completion_tokens"
    ),
    "OpenAI: a rate limit": waited_for(
        error(429, "Rate limit reached", code="rate_limit_exceeded"),
        "Rate limit reached",
        first_wait=6,
        **{"retry-after-ms": "6000"},
    ),
    "OpenAI: no quota": Case(
        error(429, "Check your plan", type="insufficient_quota"), "stops", "Check your plan"
    ),
    "OpenAI: a wrong key": Case(error(401, f"Incorrect key: {KEY}"), "stops", "key: <key>"),
    "OpenAI: a blocked region": Case(error(403, "Country not supported"), "stops", "Country"),
    "OpenAI: an unsupported value": Case(
        error(400, "Unsupported value: 'temperature'"), "unjudged", "'temperature'"
    ),
    "Azure: a filtered prompt": Case(
        error(400, "It was filtered", code="content_filter", innererror=FILTERED),
        "unjudged",
        "violence",
    ),
    "Azure: a filtered reply": unusable(
        choice(finish_reason="content_filter", message={}, content_filter_results=FILTERED),
        "violence",
    ),
    "Azure: a filter that did not run": Case(
        choice(
            message={"content": ANSWER},
            content_filter_results={"error": {"code": "content_filter_error"}},
        ),
        "judged",
    ),
    "Azure: no such deployment": Case(
        error(404, code="DeploymentNotFound"), "stops", "DeploymentNotFound"
    ),
    "Anthropic: fences and prose": understood(f"{FRAGMENT}\n```json\n{ANSWER}\n```\nSee {{q05}}."),
    "Anthropic: a refusal in prose": unusable(completion("I won't judge it."), "I won't judge"),
    "Anthropic: no JSON mode": Case(
        error(400, "response_format.type: Input should be 'json_schema'"),
        "stops",
        "--no-json-request",
    ),
    "Anthropic: no credit": Case(error(400, "Your credit balance is too low."), "stops", "quota"),
    "Anthropic: overloaded": waited_for(error(529, type="overloaded_error"), "overloaded_error"),
    "Gemini: thoughts": understood(f"<thought>{DRAFT}</thought>{ANSWER}"),
    "Gemini: a delay in the body": waited_for(
        gemini(429, "You exceeded your current quota. " * 30, RETRY_INFO), "exceeded", 41
    ),
    "Gemini: the daily quota": Case(
        gemini(429, "Exceeded", DAILY_QUOTA, RETRY_INFO), "stops", "PerDay"
    ),
    "Gemini: a wrong key": Case(gemini(400, "API key not valid."), "stops", "OPENAI_API_KEY"),
    "Gemini: a blocked reply": unusable(
        choice(finish_reason="content_filter: PROHIBITED_CONTENT"), "PROHIBITED_CONTENT"
    ),
    "OpenRouter: padding and reasoning": Case(
        (200, b"\n  \n" + json.dumps(completion(ANSWER, reasoning=DRAFT)[1]).encode()), "judged"
    ),
    "OpenRouter: 429 in a 200": waited_for(error(200, "Slow down", code=429), "429 Slow down"),
    "OpenRouter: 400 in a 200": Case(
        error(200, "Provider returned error", code=400, metadata={"raw": "Image too small"}),
        "unjudged",
        "Image too small",
    ),
    "OpenRouter: 402 in a 200": Case(error(200, "Add credits", code=402), "stops", "Add credits"),
    "OpenRouter: an error in the choice": waited_for(
        choice(
            finish_reason="error",
            message={"content": DRAFT},
            error={"code": 502, "message": "Provider disconnected"},
        ),
        "Provider disconnected",
    ),
    "OpenRouter: an error that was charged": unusable(
        (200, {"error": {"code": 502, "message": "Lost"}, "usage": {"prompt_tokens": 9}}), "Lost"
    ),
    "OpenRouter: a provider's own quota": waited_for(
        error(502, "Provider returned error", metadata={"raw": "insufficient_quota"}), "Provider"
    ),
    "OpenRouter: moderation": Case(
        error(403, "Your input was flagged", metadata=MODERATION), "unjudged", "was flagged"
    ),
    "OpenRouter: a guardrail": Case(error(403, "Request blocked: pattern"), "unjudged", "pattern"),
    "OpenRouter: credit held by requests in flight": waited_for(
        error(402, "Retry later"), "Retry later", 20, **{"Retry-After": "20"}
    ),
    "OpenRouter: no credit": Case(error(402, "Insufficient credits"), "stops", "quota"),
    "Mistral: thinking parts": understood([THINKING_PART, text(ANSWER[:30]), text(ANSWER[30:])]),
    "Mistral: only a thinking part": unusable(completion([THINKING_PART]), "only thinking"),
    "Mistral: thinking tags": understood(f"[THINK]{DRAFT}[/THINK]{ANSWER}"),
    "Mistral: a full context": unusable(completion(DRAFT, "model_length"), "context length"),
    "Mistral: too many images": Case(
        (400, {"object": "error", "message": "Over 8 images"}), "unjudged", "Over 8 images"
    ),
    "vLLM: reasoning_content": understood(ANSWER, reasoning_content=DRAFT),
    "vLLM: only reasoning": unusable(completion(None, reasoning=DRAFT), "only thinking"),
    "vLLM: think tags": understood(f"<think>{FRAGMENT} {DRAFT}</think>\n\n{ANSWER}"),
    "vLLM: no opening tag": understood(f"{FRAGMENT} {DRAFT}</think>\n\n{ANSWER}"),
    "vLLM: no closing tag": unusable(completion(f"<think>{DRAFT}"), "only thinking"),
    "vLLM: nothing after the thinking": unusable(completion(f"{DRAFT}</think>"), "only thinking"),
    "vLLM: cut off in the thinking": unusable(completion(DRAFT, "length"), "cut off"),
    "vLLM: Kimi's tags": understood(f"◁think▷{DRAFT}◁/think▷{ANSWER}"),
    "vLLM: Seed's tags": understood(f"<seed:think>{DRAFT}</seed:think>{ANSWER}"),
    "vLLM: channels": understood(
        f"<|channel|>analysis<|message|>{DRAFT}<|end|><|channel|>final<|message|>{ANSWER}"
    ),
    "vLLM: channels without special tokens": understood(f"analysis{DRAFT}assistantfinal{ANSWER}"),
    "vLLM: an aborted request": unusable(completion(DRAFT, "abort"), "abort"),
    "vLLM: too many images": Case(
        error(400, 'At most 2 "image" items', code=400), "unjudged", 'At most 2 "image" items'
    ),
    "LM Studio: no JSON mode": Case(
        (400, {"error": "'response_format.type' must be 'json_schema' or 'text'"}),
        "stops",
        "--no-json-request",
    ),
    "LM Studio: a URL without /v1": Case(
        (200, {"error": "Unexpected endpoint or method."}), "stops", "base URL"
    ),
    "any: thinking after the answer": understood(f"{ANSWER}<thinking>{DRAFT}</thinking>"),
    "any: a tag in a rationale": understood(ANSWER.replace("}", ', "rationale": "</think>"}', 1)),
    "any: a raw line break": understood(ANSWER.replace("}", ', "rationale": "a\nb"}', 1)),
    "any: the same answer twice": understood(f"{ANSWER}\n{ANSWER}"),
    "any: an unmarked draft": unusable(completion(f"{DRAFT} No: {ANSWER}"), "several"),
    "any: a draft, then a broken answer": unusable(completion(DRAFT + ANSWER[:40]), "several"),
    "any: two verdicts for one item": unusable(
        completion(ANSWER.replace('"no"', '"no", "verdict": "yes"')), "'verdict' is given twice"
    ),
    "any: endless nesting": unusable(completion('{"a":' * 5000), "not valid JSON"),
    "any: an error without a status in a 200": Case(
        (200, {"error": "The model crashed"}), "unjudged", "The model crashed", requests=5
    ),
    "any: a proxy's error page": waited_for((502, b"<h1>Bad\x1b Gateway</h1>"), "Bad Gateway"),
    "any: a login page": unusable((200, b"<h1>Please sign in</h1>"), "Please sign in"),
    "any: the key where the quote is cut": Case(error(400, "x" * 580 + KEY), "unjudged", "x<key>"),
}


@pytest.fixture
def waits(monkeypatch):
    """The seconds that the client would have slept."""
    seconds = []
    monkeypatch.setattr(Meter, "sleep", lambda _, wait: seconds.append(wait))
    monkeypatch.setattr(Meter, "pause_all", lambda *_: None)
    return seconds


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_servers_reply_is_understood(server, data, waits, monkeypatch, case):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    server.respond, server.headers = lambda _: case.response, case.headers
    reward = ChecklistReward(ApiJudge("vlm", server.url, retries=12))
    try:
        result = reward(load_tasks(data)[:1], [numbered_frames(5)], fps=16)
        outcome, reason = ("unjudged", result.failures[0]) if result.failures else ("judged", "")
    except InputError as refusal:
        outcome, reason = "stops", str(refusal)

    assert (outcome, len(server.requests)) == (case.outcome, case.requests), reason
    assert case.words in reason
    assert KEY[:6] not in reason
    if outcome == "judged":
        assert result.scores["state_correctness"] < result.scores["action_fidelity"] == 1
    if case.first_wait:
        assert waits[0] == case.first_wait


REFUSALS = {
    "OpenAI: a field": completion(None, refusal="I can't help"),
    "OpenAI: prose": completion("I'm sorry, I can't assist with that."),
    "OpenAI: an image": error(400, "Not allowed", code="content_policy_violation"),
    "Azure": choice(finish_reason="content_filter", message={}),
    "Gemini: a reply": choice(finish_reason="content_filter: PROHIBITED_CONTENT"),
    "Gemini: a request": (200, {"promptFeedback": {"blockReason": "OTHER"}}),
    "DashScope": error(400, "Inappropriate content", code="data_inspection_failed"),
    "DashScope behind a gateway": error(500, "InternalError.Algo.DataInspectionFailed"),
    "Zhipu": choice(finish_reason="sensitive", message={"content": ""}),
    "OpenRouter": error(403, "Your input was flagged", metadata=MODERATION),
    "xAI": error(403, "Content violates usage guidelines."),
    "any: no cause given": error(400),
}
OTHER_FAILURES = {
    "an outage": error(503),
    "a filter that is down": error(503, "Moderation is unavailable", code="content_filter_error"),
    "a rate limit": error(429),
    "a lost connection": DROP,
    "an aborted request": completion(DRAFT, "abort"),
    "too few tokens": completion("", "length"),
    "broken JSON": completion(ANSWER[:40]),
    "a login page": (200, b"<h1>Please sign in</h1>"),
}


@pytest.mark.parametrize("name", REFUSALS | OTHER_FAILURES)
def test_only_a_refused_video_gets_the_lowest_reward_of_its_task(server, data, waits, name):
    replies = {1: completion(reply()), 2: completion(ANSWER), 4: completion(DRAFT)}
    server.respond = lambda r: replies.get(len(r.jpegs), (REFUSALS | OTHER_FAILURES)[name])
    task, other, _ = load_tasks(data)
    videos = [numbered_frames(count) for count in (1, 2, 3, 4)]
    result = ChecklistReward(ApiJudge("vlm", server.url))([task, task, task, other], videos, fps=4)

    best, lowest, failed, of_other_task = result.rewards
    assert best > lowest > of_other_task
    assert (failed == lowest) if name in REFUSALS else math.isnan(failed)
    assert list(result.failures) == [2]
    assert math.isnan(result.scores["overall"][2])


@pytest.mark.parametrize(
    ("fault", "headers"),
    [(DROP, {}), (error(503, "Restarting"), {}), (error(503, "Restarting"), {"Retry-After": "1"})],
)
def test_an_outage_of_seven_minutes_costs_no_video(judge, server, out, waits, fault, headers):
    server.respond = lambda _: fault if sum(waits) < 7 * 60 else completion(reply())
    server.headers = headers
    result = judge("--concurrency", 1)
    assert (result.status, judged(out)) == (0, TASKS)
    assert "Retry 8 of 12" in result.err


def test_in_python_too_an_outage_costs_no_video(server, data, waits):
    server.respond = lambda _: error(503) if sum(waits) < 7 * 60 else completion(reply())
    server.headers = {}
    reward = ChecklistReward(ApiJudge("vlm", server.url))
    assert reward(load_tasks(data), [numbered_frames(5)] * 3, fps=16).rewards.tolist() == [1] * 3


def test_a_server_that_restarts_is_waited_for(judge, out, monkeypatch):
    first = JudgeServer().__enter__()
    second, waited = [], []

    def answer_and_stop(_):
        first.__exit__()
        return completion(reply())

    def sleep(_, seconds):
        waited.append(seconds)
        if sum(waited) > 180:
            second.append(JudgeServer(first.port).__enter__())

    first.respond = answer_and_stop
    monkeypatch.setattr(Meter, "sleep", sleep)
    result = judge("--concurrency", 1, url=first.url)
    second[0].__exit__()
    assert (result.status, judged(out)) == (0, TASKS)
    assert "refused" in result.err


def test_only_the_first_video_waits_long_for_a_server_that_stays_down(judge, server, waits):
    server.respond, server.headers = lambda _: error(503), {}
    assert judge("--concurrency", 1).status == 1
    assert len(server.requests) == 13 + 5 + 5


def test_a_url_that_never_answered_is_not_waited_for(judge, waits):
    with JudgeServer() as gone:
        pass
    result = judge("--level", "L1", url=gone.url)
    assert (result.status, "refused" in result.err) == (1, True)
    assert sum(waits) < 10


def test_no_json_request_leaves_out_the_format_and_is_part_of_the_identity(judge, server, out):
    def respond(request):
        if "response_format" in request.body:
            return error(400, "response_format is not supported")
        return completion(f"```json\n{ANSWER}\n```")

    server.respond = respond
    refused = judge("--concurrency", 1)
    assert (refused.status, len(server.requests)) == (2, 1)
    assert judge("--no-json-request").status == 0
    saved = json.loads((out / "t1_L1.json").read_bytes())
    assert saved["judge"]["options"] == {"response_format": "none"}


@pytest.mark.thorough
def test_a_recipe_or_its_flag_leaves_out_the_format(train, recipe, server):
    server.respond = lambda _: error(400, "Stop here")
    train("--judge.no-json-request")
    train()
    recipe.write_text(recipe.read_text().replace("[judge]", "[judge]\nno_json_request = true"))
    train()
    assert ["response_format" in r.body for r in server.requests] == [False, True, False]


def test_a_server_that_knows_only_max_tokens_gets_the_limit_under_that_name(judge, server, out):
    def respond(request):
        if "max_completion_tokens" in request.body:
            detail = {"type": "extra_forbidden", "loc": ["body", "max_completion_tokens"]}
            return 422, {"object": "error", "message": {"detail": [detail]}}
        return completion(reply())

    server.respond = respond
    assert judge("--max-completion-tokens", 900, "--concurrency", 1, "--retries", 0).status == 0
    assert [request.body.get("max_tokens") for request in server.requests] == [None, 900, 900, 900]


def test_a_limit_that_is_too_large_is_reported_under_its_own_name(judge, server):
    server.respond = lambda _: error(400, "max_completion_tokens is too large")
    result = judge("--max-completion-tokens", 10**7, "--level", "L1")
    assert (result.status, len(server.requests), "too large" in result.err) == (1, 1, True)


def test_an_error_in_a_200_is_not_counted_as_spending(judge, server):
    server.respond = lambda _: error(200, code=429)
    assert judge("--level", "L1", "--retries", 1, "--json").json["usage"]["requests"] == 0
