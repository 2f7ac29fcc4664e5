"""`labinstruct serve`, as the clients of UniRL and Flow-Factory use it."""

import base64
import io
import selectors
import socket
import sys
from contextlib import ExitStack
from unittest.mock import MagicMock
from urllib.parse import urlsplit

import httpx2
import numpy as np
import pytest
from PIL import Image, ImageOps

from labinstruct import ChecklistReward, load_tasks, write_prompt_table
from labinstruct.other_trainers.server import MAX_BODY_BYTES, MAX_WAITING
from labinstruct.video.clip import Clip
from tests.conftest import OFFICIAL
from tests.support.data import edit_json, numbered_frames, scene, write_video
from tests.support.server import error
from tests.support.serving import assert_nothing_is_left

VIDEOS = [numbered_frames(16 * n + 17)[16 * n :] for n in range(4)]
LONG = numbered_frames(49)
UNIRL = OFFICIAL.parents[1] / "peers" / "UniRL"
TOKEN = "0123456789abcdef-a-token"


def text(data):
    return base64.b64encode(data).decode()


def png(picture):
    picture = picture if isinstance(picture, Image.Image) else Image.fromarray(picture)
    picture.save(file := io.BytesIO(), "PNG")
    return text(file.getvalue())


def frames(videos, prompt="Pour it.", photo=None):
    """A request of Flow-Factory."""
    return {
        "prompt": [prompt] * len(videos),
        "image": None,
        "video": [list(map(png, video)) for video in videos],
        "condition_images": [[png(photo)]] * len(videos) if photo else None,
        "condition_videos": None,
    }


def file(video, fps=16, prompt="Pour it.", metadata=None, **turn):
    """One of the requests of UniRL."""
    turn = turn or {"video_b64": text(Clip(video, fps).to_mp4())}
    history = [{"text": prompt, **turn}]
    return {"history": history, "required_rewards": ["labinstruct"], "metadata": metadata}


def test_both_formats_get_the_in_process_numbers_and_failures_are_never_zero(
    serve, small_recipe, server, tmp_path
):
    expected = ChecklistReward.from_recipe(small_recipe)(["t1_L1"] * 4, VIDEOS, fps=16)
    assert len(set(expected.rewards)) == 4
    serving = serve("--recipe", small_recipe)
    assert serving.post("/compute", frames(VIDEOS)).json() == {"rewards": expected.rewards.tolist()}

    path = write_video(tmp_path / "private.mp4", 17)
    bad = {
        "8 fps": file(VIDEOS[0], fps=8),
        "no path is read": file(None, video_path=str(path)),
        "cannot be read": file(None, video_b64=text(b"ffconcat version 1.0\nfile private.mp4\n")),
        "cannot be decoded": file(None, video_b64="a"),
        "fits t2_L2, t3_L2": file(LONG, prompt="fill the red beaker"),
        "No task has": file(VIDEOS[0], prompt="pour it"),
        "limit of 1,024 frames": file(np.zeros((1025, 64, 64, 3), np.uint8), fps=1000),
        "required_rewards": file(VIDEOS[0]) | {"required_rewards": ["clip", "labinstruct"]},
    }
    named = file(VIDEOS[3], prompt="rewritten", metadata={"task_id": "t1_L1"})
    asked = len(server.requests)
    answer = serving.post("/score", {"requests": [*map(file, VIDEOS[:3]), named, *bad.values()]})
    results, errors = answer.json()["results"], answer.json()["errors"]
    metrics = [result["labinstruct"] for result in results[:4]]
    assert [next(iter(each.values())) for each in metrics] == expected.rewards.tolist()
    assert [each["overall"] for each in metrics] == expected.scores["overall"].tolist()
    assert (errors[:4], results[4:]) == ([{}] * 4, [{}] * len(bad))
    for cause, reported in zip(bad, errors[4:], strict=True):
        assert cause in reported["labinstruct"]
    health = httpx2.get(f"{serving.url}/health", trust_env=False).json()
    assert health == {"status": "ok", "rewards": {"labinstruct": list(metrics[0])}}

    too_long = serving.post("/compute", frames([VIDEOS[0][::-1], LONG]))
    assert (too_long.status_code, "num_frames" in too_long.json()["error"]) == (500, True)
    for malformed in ([], {"prompt": ["Pour it."], "video": []}, {"prompt": [], "video": None}):
        assert serving.post("/compute", malformed).status_code == 400
    assert len(server.requests) == asked

    with_a_new_one = frames([*VIDEOS, VIDEOS[0][::-1]])
    server.respond = lambda _: error(400, "blocked", code="content_filter")
    assert serving.post("/compute", with_a_new_one).json()["rewards"][4] == min(expected.rewards)
    server.respond = lambda _: error(500, "out of memory")
    failed = serving.post("/compute", with_a_new_one)
    assert (failed.status_code, list(failed.json())) == (500, ["error"])
    assert serving.stop() == 0
    assert "out of memory" in serving.log.read_text()


def test_the_photo_decides_between_tasks_with_one_instruction(serve, small_recipe, data, server):
    bench = scene(1)
    moved = bench.copy()
    moved.paste("white", (100, 60, 140, 120))
    for id_, photo in (("t2_L2", bench), ("t3_L2", moved)):
        photo.save(data / "first_frames" / f"{id_}.jpg")
    edit_json(data / "checklists" / "t3_L2_qa.json", lambda c: c["items"][0].update(question="?"))
    serving = serve("--recipe", small_recipe)

    def judged(photo, video):
        answer = serving.post("/compute", frames([video], "fill the red beaker", photo)).json()
        return answer.get("error") or server.requests[-1].task

    assert judged(moved.resize((96, 64)), LONG) == "t3_L2"
    assert judged(ImageOps.fit(bench, (96, 64)), LONG) == "t2_L2"
    assert judged(ImageOps.fit(moved, (64, 64)), LONG[::-1]) == "t3_L2"
    for unclear in (None, scene(2), Image.blend(bench, moved, 0.5)):
        assert "no photo tells them apart" in judged(unclear, LONG)


@pytest.mark.thorough
def test_answers_and_spending_outlast_a_restart(serve, small_recipe, server):
    flags = ("--recipe", small_recipe, "--judge.max-total-tokens", 4000)
    first = serve(*flags)
    paid = first.post("/compute", frames(VIDEOS[:3])).json()
    assert (len(paid["rewards"]), first.stop()) == (3, 0)
    second = serve(*flags)
    assert "max_total_tokens" in second.post("/compute", frames(VIDEOS[3:])).json()["error"]
    assert second.post("/compute", frames(VIDEOS[:3])).json() == paid
    assert len(server.requests) == 3


@pytest.mark.thorough
def test_a_judge_with_a_server_is_started_and_stopped(serve, small_recipe, served, tmp_path):
    serving = serve("--recipe", small_recipe, *served.flags)
    assert len(serving.post("/compute", frames(VIDEOS[:1])).json()["rewards"]) == 1
    assert (serving.stop(), len(served.starts())) == (0, 1)
    assert_nothing_is_left(tmp_path)


def test_a_token_stands_in_the_path_or_a_header_and_a_rate_is_not_guessed(
    serve, small_recipe, data, server
):
    judge = ("--judge.model", "vlm", "--judge.base-url", server.url)
    serving = serve("--data", data, *judge, LABINSTRUCT_TOKEN=TOKEN)
    serving.url = serving.url.removesuffix("/$LABINSTRUCT_TOKEN")
    request = {"requests": [file(VIDEOS[0], fps=8)]}
    for route, headers in (
        ("/score", {}),
        (f"/{TOKEN[:-1]}/score", {}),
        (f"/{TOKEN}/score", {"Origin": "null"}),
    ):
        assert serving.post(route, request, headers=headers).status_code == 403
    assert server.requests == []
    for route, headers in (
        (f"/{TOKEN}/score", {}),
        ("/score", {"Authorization": f"Bearer {TOKEN}"}),
    ):
        [result] = serving.post(route, request, headers=headers).json()["results"]
        assert result["labinstruct"]["reward"] == 1
    assert "--fps" in serving.post(f"/{TOKEN}/compute", frames(VIDEOS[:1])).json()["error"]
    serving.stop()
    assert TOKEN not in serving.log.read_text()


@pytest.mark.parametrize("token", ["", "short"])
def test_only_loopback_goes_without_a_token(cli, small_recipe, monkeypatch, token):
    monkeypatch.delattr("socket.create_server")
    monkeypatch.setenv("LABINSTRUCT_TOKEN", token)
    result = cli("serve", "--recipe", small_recipe, "--host", "0.0.0.0")
    assert (result.status, "LABINSTRUCT_TOKEN" in result.err) == (2, True)


def test_a_large_body_and_a_long_queue_are_refused_before_any_upload(serve, small_recipe):
    serving = serve("--recipe", small_recipe, "--judge.concurrency", 1)
    with ExitStack() as stack, selectors.DefaultSelector() as answered:

        def announce(size):
            address = ("127.0.0.1", urlsplit(serving.url).port)
            client = stack.enter_context(socket.create_connection(address))
            head = f"POST /compute HTTP/1.1\r\nHost: localhost\r\nContent-Length: {size}\r\n\r\n"
            client.sendall(head.encode())
            return client

        assert b" 413 " in announce(MAX_BODY_BYTES + 1).recv(20)
        for _ in range(2 + MAX_WAITING + 1):
            answered.register(announce(1), selectors.EVENT_READ)
        [(last, _)] = answered.select(600)
        assert b" 503 " in last.fileobj.recv(20)
    while (answer := serving.post("/compute", frames(VIDEOS[:1]))).status_code == 503:
        pass
    assert len(answer.json()["rewards"]) == 1


@pytest.mark.thorough
def test_a_recipe_that_states_no_rate_has_that_of_its_model(serve, recipe, tiny_wan, tmp_path):
    (model := tmp_path / "model").mkdir()
    for part in set(tiny_wan().iterdir()) - {tiny_wan() / "generation.toml"}:
        (model / part.name).symlink_to(part)
    recipe.write_text(recipe.read_text().replace(str(tiny_wan()), str(model)))
    serving = serve("--recipe", recipe)
    answer = serving.post("/compute", frames(VIDEOS[:1], "train1_L1")).json()
    assert "at 16 fps last 1.1 s, but the recipe's L1 videos last 4.1 s" in answer["error"]


@pytest.mark.thorough
@pytest.mark.skipif(not UNIRL.is_dir(), reason="needs a clone of UniRL beside the checkout")
def test_unirls_own_client_reads_our_table_and_gets_the_in_process_numbers(
    serve, small_recipe, data, tmp_path, monkeypatch
):
    import torch

    monkeypatch.syspath_prepend(UNIRL)
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    for unused in ("ray", "omegaconf"):  # its packages import these, and its client needs neither
        monkeypatch.setitem(sys.modules, unused, MagicMock())
    from unirl.data.datasets import TextPromptDataset
    from unirl.reward import remote
    from unirl.types.primitives import Texts, Video, Videos
    from unirl.types.reward import RewardRequest

    table = write_prompt_table(data, tmp_path / "table", trainer="unirl")
    rows = list(map(TextPromptDataset(str(table)).get_prompt_example, (0, 0, 0, 0, 1, 2)))
    assert Image.open(rows[0]["media_refs"][0].uri).size == load_tasks(data)[0].photo().size
    videos = [*VIDEOS, LONG, LONG[::-1].copy()]
    tensors = [torch.tensor(video).permute(0, 3, 1, 2) for video in videos]
    request = RewardRequest(
        primitives={"text": Texts(texts=[row["prompt"] for row in rows])},
        generated={"video": Videos.from_list([Video(frames=each) for each in tensors])},
        metadata=[row["metadata"] for row in rows],
    )
    keys = {"base_url": serve("--recipe", small_recipe).url, "required_rewards": ("labinstruct",)}

    def ask(**more):
        spec = remote.RemoteRewardSpec(**keys, input_kind="video", **more)
        client = remote.RemoteRewardBackend(config=spec, base_device="cpu")
        assert client.is_available()
        return client.compute_rewards(request)

    answer, ids = ask(video_fps=16), [row["metadata"]["task_id"] for row in rows]
    assert all(answer.successes)
    # UniRL compresses a video in its own way, which changes a term that reads pixels.
    files = [tmp_path / f"{n}.mp4" for n in range(len(videos))]
    for path, video in zip(files, request.videos, strict=True):
        path.write_bytes(base64.b64decode(remote._encode_video_b64(video, fps=16)))
    reward = ChecklistReward.from_recipe(small_recipe)
    assert answer.rewards == reward(ids, files).rewards.tolist()
    assert answer.rewards == pytest.approx(reward(ids, videos, fps=16).rewards, abs=0.005)
    assert all("8 fps" in reason for reason in ask().errors)
