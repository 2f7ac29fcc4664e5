"""The reward of a recipe, in another trainer's processes and threads."""

import json
import multiprocessing
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import pytest
from PIL import Image
from pyarrow import parquet

from labinstruct import (
    ApiJudge,
    ChecklistReward,
    InputError,
    RunStopped,
    compute_score,
    load_tasks,
    write_prompt_table,
)
from labinstruct.video.clip import Clip
from tests.support.data import numbered_frames, write_json
from tests.support.server import error

VIDEOS = [numbered_frames(16 * n + 17)[16 * n :] for n in range(4)]


def test_a_recipes_reward_gives_the_numbers_of_its_run(train, recipe, run, server, monkeypatch):
    encoded, to_mp4 = {}, Clip.to_mp4

    def remembering(clip):
        encoded[file := to_mp4(clip)] = clip
        return file

    monkeypatch.setattr(Clip, "to_mp4", remembering)
    (recipe.parent / "mine.py").write_text("def edge(task, v, a): return v[-1, -1, -1, 0] / 255")
    terms = ("passed_share", "motion", "first_frame_similarity", "mine.py:edge")
    tables = "".join(f'[[reward.terms]]\nfunction = "{term}"\nweight = 0.3\n' for term in terms)
    recipe.write_text(f"{recipe.read_text()}[reward]\ndense = 0.2\n{tables}")
    (rules := recipe.parent / "test" / "rules").mkdir()
    (rules / "vlm_judge.txt").write_text('Judge.\n\n"task_id": "{{TASK_ID}}" {{QA_CHECKLIST_JSON}}')
    assert train("--train.steps-per-round", 1).status == 0

    [file] = run.path.rglob("rewards.json")
    groups = json.loads(file.read_text())["groups"]
    ids = [group["task"] for group in groups for _ in group["videos"]]
    stored = [video for group in groups for video in group["videos"]]
    files = sorted(file.parent.rglob("*.mp4"))
    clips = [encoded[each.read_bytes()] for each in files]
    assert len({video["reward"] for video in stored}) > 4

    asked = len(server.requests)
    reward = ChecklistReward.from_recipe(recipe, cache=run.path / ".judge" / "cache")
    for videos in (files, [clip.pixels for clip in clips]):
        result = pickle.loads(pickle.dumps(reward))(ids, videos, fps=clips[0].fps)
        assert result.rewards.tolist() == [video["reward"] for video in stored]
        for name, values in result.terms.items():
            assert values.tolist() == [video["terms"][name] for video in stored]
    assert len(server.requests) == asked


def test_a_worker_process_gets_the_reward_but_no_pickle_holds_the_key(
    small_recipe, data, server, monkeypatch
):
    monkeypatch.setenv("OPENAI_API_KEY", "a-key-of-some-length")
    own = ChecklistReward(ApiJudge("vlm", server.url), data=data)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        for reward in (own, ChecklistReward.from_recipe(small_recipe)):
            here = reward(["t1_L1"] * 4, VIDEOS, fps=16).rewards.tolist()
            assert b"a-key-of" not in pickle.dumps(reward)
            there = worker.submit(reward, ["Pour it."] * 4, VIDEOS, fps=16).result()
            assert there.rewards.tolist() == here
            assert len(set(here)) == 4
    assert {request.authorization for request in server.requests} == {"Bearer a-key-of-some-length"}


@pytest.mark.parametrize(
    ("name", "has_data", "message"),
    [
        ("t1_L1", False, "Pass data=FOLDER"),
        ("t9_L1", True, "No task has the id or the instruction 't9_L1'"),
        ("fill the red beaker", True, "fits t1_L1, t2_L2, t3_L2"),
    ],
)
def test_a_name_that_fits_no_task_or_several_is_refused(data, server, name, has_data, message):
    reward = ChecklistReward(ApiJudge("vlm", server.url), data=data if has_data else None)
    with pytest.raises(InputError, match=message):
        reward([load_tasks(data)[0], name], VIDEOS[:2], fps=16)
    assert server.requests == []


def test_test_tasks_are_refused_unless_leaks_are_allowed(cli, small_recipe, data, server, tmp_path):
    judge, test = ApiJudge("vlm", server.url), tmp_path / "test"
    with pytest.raises(InputError, match="share material with test"):
        ChecklistReward.from_recipe(small_recipe, data=test)
    allowed = ChecklistReward.from_recipe(small_recipe, data=test, allow_leaks=True)
    assert allowed(["held1_L1"], VIDEOS[:1], fps=16).failures == {}

    write_json(data / "release.json", {})
    for refused in (
        lambda: ChecklistReward(judge, data=data),
        lambda: ChecklistReward.from_recipe(small_recipe),
        lambda: write_prompt_table(data, tmp_path / "table", trainer="unirl"),
    ):
        with pytest.raises(InputError, match="the benchmark's test tasks"):
            refused()
    result = cli("serve", "--data", data, "--judge.model", "sim", "--out", tmp_path / "out")
    assert (result.status, "--allow-leaks" in result.err) == (2, True)
    for reward, task in (
        (ChecklistReward(judge), load_tasks(data)[0]),
        (ChecklistReward(judge, data=data, allow_leaks=True), "t1_L1"),
    ):
        assert reward([task], VIDEOS[:1], fps=16).rewards.tolist() == [1]


def test_every_shipped_recipe_scores_whole_tasks_without_torch(data, server, tmp_path):
    (tmp_path / "lab").mkdir()
    data.rename(tmp_path / "lab" / "train")
    script = f"""
import sys, numpy, labinstruct
from labinstruct.train.recipe_file import SHIPPED
for name in SHIPPED.glob("*.toml"):
    reward = labinstruct.ChecklistReward.from_recipe(name.stem, base_url="{server.url}")
    assert reward(["t2_L2"], [numpy.zeros((9, 64, 64, 3))], fps=4).scores["overall"] == [1]
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert {len(request.ids) for request in server.requests} == {7}


def test_a_recipe_that_cannot_be_followed_is_refused(small_recipe):
    with pytest.raises(InputError, match="pass its URL as base_url"):
        ChecklistReward.from_recipe(small_recipe, overrides={"judge.serve": "vllm"})
    with pytest.raises(InputError, match="only in `labinstruct train`"):
        ChecklistReward.from_recipe(small_recipe, overrides={"reward.shuffle": True})


def test_a_cap_holds_over_calls_and_copies(small_recipe, server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = ChecklistReward.from_recipe(small_recipe, overrides={"judge.max_total_tokens": 4000})
    second = pickle.loads(pickle.dumps(first))
    for reward, video in zip((first, second, first), VIDEOS, strict=False):
        reward(["t1_L1"], [video], fps=16)
    with pytest.raises(RunStopped, match="max_total_tokens"):
        second(["t1_L1"], VIDEOS[3:], fps=16)
    assert second(["t1_L1"], VIDEOS[:1], fps=16).failures == {}
    assert len(server.requests) == 3


def test_concurrency_holds_over_calls_from_several_threads(data, server):
    respond, pair, inside, seen = server.respond, threading.Barrier(2), [], []

    def in_pairs(request):
        inside.append(request)
        pair.wait(60)
        seen.append(len(inside))
        pair.wait(60)
        inside.pop()
        return respond(request)

    server.respond = in_pairs
    reward = ChecklistReward(ApiJudge("vlm", server.url), data=data, concurrency=2)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda video: reward(["t1_L1"], [video], fps=16), VIDEOS * 2))
    assert seen == [2] * 8


def test_verl_omni_gets_the_reward_of_a_row_of_its_table(small_recipe, data, server, tmp_path):
    table = write_prompt_table(data, tmp_path / "table", trainer="verl-omni", level="L1")
    [row] = parquet.read_table(table).to_pylist()
    assert row["prompt"] == [{"role": "user", "content": "<image>Pour it."}]
    assert Path(row["images"][0]["image"]).is_file()

    def score(video):
        return compute_score(
            data_source=row["data_source"],
            solution_image=video.transpose(0, 3, 1, 2),
            ground_truth=row["reward_model"]["ground_truth"],
            extra_info=row["extra_info"],
            recipe=str(small_recipe),
            fps=16,
            reward_router_address="unused",
        )

    expected = ChecklistReward.from_recipe(small_recipe)(["t1_L1"] * 4, VIDEOS, fps=16)
    assert [score(video)["score"] for video in VIDEOS] == expected.rewards.tolist()
    server.respond = lambda _: error(400, "too big")
    with pytest.raises(RunStopped, match="too big"):
        score(VIDEOS[0])


def test_a_tables_photos_are_upright_for_a_trainer_that_reads_no_exif(data, tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    Image.new("RGB", (48, 32)).save(data / "first_frames" / "t2_L2.jpg", exif=exif)
    table = write_prompt_table(data, tmp_path / "table", trainer="Flow-Factory", level="L2")
    rows = list(map(json.loads, table.read_text().splitlines()))
    assert [row["prompt"] for row in rows] == ["fill the red beaker"] * 2
    assert [Image.open(row["image"]).size for row in rows] == [(32, 48), (32, 32)]
