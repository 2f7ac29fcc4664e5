"""The paper's prompt is the default, and scores say where they leave the paper's protocol."""

import json
import shutil
import textwrap

import numpy as np
import pytest

from labinstruct import ApiJudge, load_tasks
from labinstruct.video.clip import Clip
from tests.support.data import ITEMS, edit_json, reply, write_json, write_video
from tests.support.results import write_benchmark
from tests.support.server import completion, error

PROMPT = "You are the folder's own judge.\n\nAnswer these: {{QA_CHECKLIST_JSON}}"
SHORT = ["--train.steps-per-round", 1, "--eval.limit", 1]


def write_prompt(data, text=PROMPT):
    (data / "rules").mkdir(exist_ok=True)
    (data / "rules" / "vlm_judge.txt").write_text(text)


def roles(server):
    """The system messages since the last call."""
    found = {request.body["messages"][0]["content"][:15] for request in server.requests}
    server.requests.clear()
    return found


OWN, FOLDERS = {"You inspect vid"}, {"You are the fol"}


def test_an_api_judge_takes_the_folders_prompt_unless_it_is_told_otherwise(
    judge, data, out, server
):
    write_prompt(data)
    assert (judge().status, roles(server)) == (0, FOLDERS)
    shutil.rmtree(out)
    assert (judge("--prompt-file", "builtin").status, roles(server)) == (0, OWN)


def test_begun_verdicts_keep_their_prompt(judge, data, server):
    judge("--level", "L1")
    write_prompt(data)
    assert (judge().status, roles(server)) == (0, OWN)


@pytest.mark.parametrize("command", ["judge", "eval", "audit"])
def test_official_tasks_are_refused_without_the_papers_prompt(
    cli, official, server, tmp_path, command
):
    data = shutil.copytree(official, tmp_path / "data", ignore=shutil.ignore_patterns("rules"))
    data.chmod(0o755)
    for task in load_tasks(data):
        write_video(data / "video_clips" / f"{task.id}.mp4")
    dot = "judge." if command == "eval" else ""
    flags = ["--data", data, "--out", tmp_path / "out", f"--{dot}model", "vlm"]
    flags += [f"--{dot}base-url", server.url]
    flags += [] if command == "audit" else ["--videos", data / "video_clips"]
    refused = cli(command, *flags)
    assert (refused.status, "data download" in refused.err, server.requests) == (2, True, [])
    assert cli(command, *flags, f"--{dot}prompt-file", "builtin").status == 0


@pytest.mark.thorough
def test_a_run_gives_the_test_folders_prompt_to_every_judge_wherever_that_folder_goes(
    cli, train, run, server, tmp_path
):
    write_json(tmp_path / "test" / "release.json", {})
    assert "data download" in train().err
    assert "will need the judge's prompt" in train("--dry-run").out
    write_prompt(tmp_path / "test")
    second = ["--second-judge.model", "other", "--second-judge.base-url", server.url]
    assert (train(*SHORT, *second).status, roles(server)) == (0, FOLDERS)
    moved = ["--data.test", (tmp_path / "test").rename(tmp_path / "moved"), "--train.rounds", 2]
    assert cli("train", run.path / "recipe.toml", "--out", run.path, *moved).status == 0
    assert roles(server) == FOLDERS


@pytest.mark.thorough
def test_a_run_from_before_these_defaults_goes_on_as_it_began(train, run, server, tmp_path):
    def forget(record):
        record |= {"format": 1, "defaults": 2}
        for key in ("serve", "gpus", "response_format"):
            del record["recipe"]["judge"][key]
        record["recipe"]["judge"]["prompt_file"] = None

    train(*SHORT)
    edit_json(run.path / "run.json", forget)
    write_prompt(tmp_path / "test")
    assert (train(*SHORT, "--train.rounds", 2).status, roles(server)) == (0, OWN)


def test_the_papers_prompt_is_known_by_its_words(official, tmp_path):
    def is_papers(text):
        (file := tmp_path / "prompt.txt").write_text(text, "utf-8-sig", newline="\r\n")
        return ApiJudge("m", "http://127.0.0.1/v1", prompt_file=file).identity.papers_prompt

    text = (official / "rules" / "vlm_judge.txt").read_text()
    wrapped = "\n".join(textwrap.fill(line, break_on_hyphens=False) for line in text.splitlines())
    assert is_papers(text) and is_papers(wrapped)
    assert not is_papers(text.replace("do not guess", "say yes")) and not is_papers(PROMPT)


@pytest.fixture
def benchmark(tmp_path):
    """As many tasks and items as the benchmark has, with the verdicts of the official tools."""
    names = [f"{n + 1:03}_L{1 + (n > 100)}_{n % 81:03}_physics" for n in range(204)]
    counts = [13] * 100 + [12] + [19] * 63 + [18] * 40
    data = write_benchmark(tmp_path / "data", names, lambda n: (ITEMS * 3)[: counts[n]])
    for task in load_tasks(data):
        seen = {"judge_fps": 3.938, "judge_frames": 16 if task.level == "L1" else 48}
        answers = reply([item.qa_id for item in task.checklist])
        write_json(
            tmp_path / "v" / f"{task.id}.json", {"judge_model": "gpt-5.6-sol"} | seen | answers
        )
    return data


@pytest.mark.parametrize(
    ("change", "flags", "differences"),
    [
        ({}, [], []),
        ({"judge_fps": 4, "judge_frames": 21}, [], []),
        ({}, ["--level", "L1"], ["tasks"]),
        ({"judge_model": "qwen"}, [], ["judge"]),
        ({"judge_fps": 2}, [], ["judge", "length"]),
        ({"judge": {"model": "gpt-5.6-sol", "prompt": "file-1"}}, [], ["judge", "prompt"]),
        ({"judge_frames": 8}, [], ["length"]),
        ({"judge_size": [448, 256]}, [], ["size"]),
        ({"judge_size": [464, 832]}, [], []),
        ({"qa_results": []}, [], ["unjudged"]),
    ],
)
def test_scores_say_where_they_differ_from_the_protocol(
    cli, benchmark, tmp_path, change, flags, differences
):
    files = sorted((tmp_path / "v").iterdir())
    is_of_judge = "judge" in differences  # a folder of two judges would be refused
    for file in files if is_of_judge else files[:1]:
        edit_json(file, lambda verdicts: verdicts.update(change))
    scores = cli("score", "--data", benchmark, "--verdicts", tmp_path / "v", "--json", *flags).json
    assert scores["protocol"] == {"paper": not differences, "differences": differences}


def test_a_result_that_follows_the_protocol_stands_in_the_papers_table(cli, benchmark, tmp_path):
    def tables():
        flags = ["--data", benchmark, "--published", "--overall-only", "--format", "markdown"]
        return cli("leaderboard", tmp_path / "v", *flags).out.split("\n\n")[1:-1:2]

    [papers] = tables()
    assert ("| v (unchecked) | 100.0" in papers, "(published)" in papers) == (True, True)
    (tmp_path / "v" / "CONTAMINATED.txt").touch()
    apart, papers = tables()
    assert ("| leaks |" in apart, "| v " in papers) == (True, False)


def test_the_papers_judge_on_its_videos_differs_only_in_the_tasks(cli, official, server, tmp_path):
    video = Clip(np.zeros((17, 480, 832, 3), np.uint8), 4)
    (tmp_path / f"{load_tasks(official)[0].id}.mp4").write_bytes(video.to_mp4())
    flags = ["--videos", tmp_path, "--data", official, "--level", "L1", "--out", tmp_path / "out"]
    flags += ["--judge.model", "gpt-5.6-sol", "--judge.base-url", server.url]
    assert cli("eval", *flags).status == 0
    scores = json.loads((tmp_path / "out" / "scores.json").read_bytes())
    assert scores["protocol"] == {"paper": False, "differences": ["tasks"]}
    assert server.requests[0].body["response_format"] == {"type": "json_object"}


def test_a_schema_fixes_the_ids_or_lists_them_for_a_server_that_cannot(judge, server, data):
    def results_in(request):
        return request.body["response_format"]["json_schema"]["schema"]["properties"]["qa_results"]

    def as_openai(request):
        if "prefixItems" in results_in(request):
            return error(400, "Invalid schema for response_format 'verdicts': array lacks items.")
        return completion(reply(request.ids))

    server.respond = as_openai
    assert judge("--response-format", "json_schema", "--concurrency", 1).status == 0
    first, *others = map(results_in, server.requests)
    ids = server.requests[0].ids
    assert [each["properties"]["qa_id"]["enum"] for each in first["prefixItems"]] == [
        [i] for i in ids
    ]
    assert [each["items"]["properties"]["qa_id"]["enum"] for each in others] == [ids] * 3
    assert others[0]["items"]["properties"]["verdict"]["enum"] == ["yes", "no", "unjudgeable"]
    assert "Give each judge its own --out" in judge().err
