"""A judge is known by its server, weights, dtype and code, and not by its name."""

import json
import shutil
from itertools import permutations

import pytest
from huggingface_hub import constants

from labinstruct import ApiJudge, ChecklistReward, InputError, load_tasks
from labinstruct.eval.audit_folder import AuditFolder
from labinstruct.reward import Identity
from labinstruct.reward.judges import distinct
from labinstruct.reward.judges.served import command_of
from labinstruct.reward.judges.settings import JudgeSettings
from tests.support.data import IDS, TASKS, edit_json, reply, write_clips, write_json
from tests.support.hub import serve_hub
from tests.support.runs import arbitrary
from tests.support.server import JudgeServer, completion


def strict_server():
    server = JudgeServer()
    server.respond = lambda _: completion(reply(**dict.fromkeys(IDS, "no")))
    return server


@pytest.fixture
def other():
    """A server on which every video scores 0, where `server` gives 100."""
    with strict_server() as running:
        yield running


@pytest.fixture
def third():
    with strict_server() as running:
        yield running


@pytest.fixture
def judged_by(cli, data, videos, tmp_path):
    """Judge into a folder. Returns its scores, or the refusal."""

    def run(server, name, *flags):
        judge = ["--model", "vlm", "--base-url", server.url, *flags]
        result = cli("judge", "--data", data, "--videos", videos, "--out", tmp_path / name, *judge)
        if result.status:
            assert result.status == 2
            return result.err
        return cli("score", "--data", data, "--verdicts", tmp_path / name, "--json").json

    return run


def overall(scores):
    return scores["pooled"]["overall"]


def is_marked(scores):
    return "overruled" in [caveat["kind"] for caveat in scores["caveats"]]


def forget_content(*files):
    for file in files:
        edit_json(file, lambda saved: [saved["judge"].pop(key) for key in ("servers", "moved")])


def test_another_server_is_refused_until_it_has_only_moved(judged_by, server, other, third):
    assert not is_marked(judged_by(server, "v"))
    assert "--judge.moved" in judged_by(other, "v")
    moved = judged_by(other, "v", "--judge.moved")
    assert (overall(moved), is_marked(moved)) == (100, True)
    assert judged_by(other, "v") == moved
    assert "--judge.moved" in judged_by(third, "v")
    assert other.requests == third.requests == []


def test_a_shared_cache_asks_another_server_again(judged_by, server, other, third, tmp_path):
    cache = ["--cache", tmp_path / "cache"]
    assert overall(judged_by(server, "a", *cache)) == 100
    assert overall(judged_by(other, "b", *cache)) == 0
    assert overall(judged_by(server, "c", *cache)) == 100
    assert len(server.requests) == len(other.requests) == len(TASKS)
    judged_by(third, "d", *cache, "--moved")  # from which of the two, the cache cannot know
    assert len(third.requests) == len(TASKS)


def test_a_judge_that_has_moved_finds_its_cache(judged_by, server, other, third, tmp_path):
    cache = ["--cache", tmp_path / "cache"]
    judged_by(server, "a", *cache)
    assert is_marked(judged_by(other, "b", *cache, "--moved"))
    assert overall(judged_by(other, "c", *cache)) == 100
    assert "--judge.moved" in judged_by(third, "b", *cache)
    assert other.requests == []


def test_a_move_is_from_the_folders_server_and_not_from_another_in_the_cache(
    judged_by, server, other, tmp_path
):
    cache = ["--cache", tmp_path / "cache"]
    judged_by(other, "b", *cache)
    judged_by(server, "a", "--level", "L1")
    with JudgeServer() as new:
        assert overall(judged_by(new, "a", *cache, "--moved")) == 100
        assert len(new.requests) == len(TASKS) - 1


def test_results_of_two_servers_are_compared_only_after_a_move(
    cli, judged_by, data, server, other, tmp_path
):
    judged_by(server, "a")
    judged_by(other, "b")
    compare = ["compare", tmp_path / "a", tmp_path / "b", "--data", data]
    refused = cli(*compare)
    assert (refused.status, "--judge.moved" in refused.err) == (2, True)
    judged_by(other, "b", "--moved")
    assert "has moved" in cli(*compare).out


def test_verdicts_that_name_no_server_adopt_only_the_first(judged_by, server, other, tmp_path):
    judged_by(server, "v")
    forget_content(*(tmp_path / "v").glob("*.json"))
    shutil.rmtree(tmp_path / "v" / ".judge")
    adopted = judged_by(other, "v", "--level", "L1")
    assert (overall(adopted), is_marked(adopted), other.requests) == (100, False, [])
    assert "--judge.moved" in judged_by(server, "v", "--level", "L2")


def test_cached_answers_that_name_no_server_adopt_only_the_first(
    data, videos, server, other, third, tmp_path
):
    def reward(judge):
        video = videos / TASKS[0] / "video.mp4"
        return ChecklistReward(judge, cache=tmp_path / "c")(load_tasks(data)[:1], [video]).rewards

    nameless = ApiJudge("vlm", server.url)
    nameless.identity = nameless.identity.model_copy(update={"servers": []})
    assert reward(nameless) == 1
    assert [reward(ApiJudge("vlm", each.url)) for each in (other, third, other)] == [1, 0, 1]


def test_a_second_judge_of_the_same_model_is_asked_afresh(cli, data, videos, server, tmp_path):
    shutil.copytree(videos, tmp_path / "copy")
    (tmp_path / "copy").rename(videos / "sample-2")
    flags = ["--best-of", "--data", data, "--videos", videos, "--out", tmp_path / "e"]
    for table in ("judge", "second-judge"):
        flags += [f"--{table}.model", "vlm", f"--{table}.base-url", server.url]
        flags += [f"--{table}.cache", tmp_path / "cache"]
    assert cli("eval", *flags).status == 0
    assert len(server.requests) == 2 * len(TASKS)  # a task's two videos are identical


def test_an_audit_holds_for_one_server(cli, data, server, other, out):
    write_clips(data)
    command = ["audit", "--data", data, "--out", out, "--limit", 1, "--model", "vlm", "--base-url"]
    assert cli(*command, server.url).status == 0
    assert cli(*command, other.url).status == 2
    first, second = (ApiJudge("vlm", each.url).identity for each in (server, other))
    audit = AuditFolder(out)
    assert [audit.record().is_of(judge) for judge in (first, second)] == [True, False]

    forget_content(audit.record_file, *out.glob("*/verdicts/*.json"))
    audit.tie_to(second)
    audit.tie_to(first)
    assert [audit.record().is_of(judge) for judge in (first, second)] == [False, True]
    assert cli(*command, server.url).status == 2


@pytest.mark.thorough
def test_a_run_resumes_on_another_server_only_after_a_move(cli, train, run, other, third):
    other.respond, short = arbitrary, ["--train.steps-per-round", 1]
    assert train(*short).status == 0
    longer = [*short, "--train.rounds", 2, "--judge.base-url"]
    refused = train(*longer, other.url)
    assert (refused.status, "--judge.moved" in refused.err, other.requests) == (2, True, [])
    assert train(*longer, other.url, "--judge.moved").status == 0
    assert "has moved" in cli("compare", f"{run.path}:0", f"{run.path}:2").out

    resume = ["train", run.path / "recipe.toml", "--out", run.path]
    assert cli(*resume).status == 0
    assert cli(*resume, "--judge.base-url", third.url).status == 2
    assert cli(*resume, "--judge.serve", "sleep {port}").status == 2

    edit_json(run.path / "run.json", lambda record: record.pop("judges"))
    assert cli(*resume, "--judge.base-url", third.url).status == 0
    assert json.loads((run.path / "run.json").read_bytes())["judges"]["judge"]["moved"]
    assert cli(*resume, "--judge.base-url", other.url).status == 2


@pytest.mark.parametrize(
    ("one", "other", "is_same"),
    [
        ("https://Judge.test/v1", "https://judge.test.:443//v1/", True),
        ("http://localhost:8000/v1", "http://127.0.0.1:8000/v1", True),
        ("http://localhost:8000/v1", "http://[::1]:8000/v1", True),
        ("http://localhost:8000/v1", "http://localhost:8001/v1", False),
        ("https://judge.test/a/v1", "https://judge.test/b/v1", False),
    ],
)
def test_only_harmless_spellings_of_a_url_are_one_server(one, other, is_same):
    assert (ApiJudge("vlm", one).identity == ApiJudge("vlm", other).identity) == is_same


def test_a_token_in_the_urls_path_reaches_no_file(judge, server, out):
    assert judge(url=server.url.replace("/v1", "/secret-token/v1")).status == 0
    assert not [f for f in out.rglob("*") if f.is_file() and b"secret-token" in f.read_bytes()]


def test_a_record_without_a_server_hides_no_other_judge():
    servers = ([], ["a"], ["b"], ["a", "c"], ["c"])
    for judges in permutations(Identity(model="vlm", servers=each) for each in servers):
        assert sorted(sorted(judge.servers) for judge in distinct(judges)) == [["a", "c"], ["b"]]


@pytest.fixture
def model(tmp_path):
    write_json(tmp_path / "model" / "config.json", {"layers": 2})
    (tmp_path / "model" / "tokenizer.json").write_text("{}")
    (tmp_path / "model" / "model.safetensors").write_bytes(bytes(2**20))
    return tmp_path / "model"


def change_one_byte(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 4] ^= 1
    file.write_bytes(content)


WAYS_TO_RUN = {
    "local": lambda folder: {"model": str(folder), "device": "cpu"},
    "vllm": lambda folder: {"model": str(folder), "serve": "vllm"},
    "a command": lambda folder: {"model": "vlm", "serve": f"serve --model={folder} -p {{port}}"},
}


@pytest.mark.parametrize("keys", WAYS_TO_RUN.values(), ids=WAYS_TO_RUN)
@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_judge_in_a_folder_is_known_by_all_its_files_wherever_they_lie(model, keys, file):
    before = JudgeSettings(**keys(model)).identity()
    (model / "README.md").write_text("A note.")
    model = model.rename(model.with_name("elsewhere"))
    assert JudgeSettings(**keys(model)).identity() == before
    change_one_byte(model / file)
    after = JudgeSettings(**keys(model), moved=True).identity()
    assert not after.can_reuse(before)
    assert "other weights" in before.why_not(after)


def test_an_adapter_is_known_with_its_base_and_its_dtype(model, tmp_path):
    write_json(tmp_path / "lora" / "adapter_config.json", {"base_model_name_or_path": str(model)})

    def identity(device):
        return JudgeSettings(model=str(tmp_path / "lora"), device=device).identity()

    before = identity("cpu")
    assert identity("cuda:0") == identity("cuda:1") != before
    change_one_byte(model / "model.safetensors")
    assert identity("cpu") != before


def test_a_command_is_known_by_its_shards_and_options_but_not_by_its_log(tmp_path):
    first, second, log = (tmp_path / n for n in ("m-1-of-2.gguf", "m-2-of-2.gguf", "server.txt"))
    first.write_text("first")
    second.write_text("second")

    def identity(options="", **keys):
        command = f"llama-server -m {first} --log-file {log} --port {{port}} {options}"
        return JudgeSettings(model="vlm", serve=command, **keys).identity()

    before = identity()
    log.write_text("Started.")
    assert identity(gpus=2) == before != identity("--cache-type-k q4_0")
    assert identity("--threads 8", moved=True).can_reuse(before)
    change_one_byte(second)
    assert identity() != before


def test_a_served_judge_is_the_same_on_each_new_port(cli, served, data, videos, out, server, model):
    command = ["judge", "--data", data, "--videos", videos, "--out", out, "--model", model]
    assert cli(*command, "--serve", "vllm", "--level", "L1").status == 0
    assert cli(*command, "--serve", "vllm").status == 0
    change_one_byte(model / "model.safetensors")
    assert cli(*command, "--serve", "vllm").status == 2
    assert (len(served.starts()), len(server.requests)) == (2, len(TASKS))


def test_a_judge_from_the_hub_is_known_by_its_commit_and_stays_at_it(served, tmp_path, monkeypatch):
    old, new = "a" * 40, "b" * 40
    commits = {old: {"config.json": b"{}"}}
    local = JudgeSettings(model="lab/set", device="cpu")
    by_vllm = JudgeSettings(model="lab/set", serve="vllm")
    with serve_hub(commits) as url:
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        before = [local.identity(), by_vllm.identity()]
        commits[new] = commits[old]
        assert [local.identity(), by_vllm.identity()] == before
        assert command_of(by_vllm)[-2:] == ["--revision", old]
        shutil.rmtree(tmp_path / "hub")
        assert local.identity() != before[0]
        assert by_vllm.identity() != before[1]


def test_python_has_the_defaults_and_the_limits_of_the_command(server):
    command = JudgeSettings(model="vlm", base_url=server.url)
    assert ApiJudge("vlm", server.url).identity == command.identity()
    with pytest.raises(InputError, match="retries"):
        ApiJudge("vlm", server.url, retries=-1)
    with pytest.raises(InputError, match="Remove one"):
        ApiJudge("vlm", server.url, no_json_request=True, response_format="json_schema")
    with pytest.raises(InputError, match="concurrency"):
        ChecklistReward(ApiJudge("vlm", server.url), concurrency=0)
