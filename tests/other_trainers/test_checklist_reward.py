import numpy as np
import pytest
import torch
from PIL import Image

from labinstruct import ApiJudge, ChecklistReward, InputError, load_tasks
from labinstruct.video.clip import Clip
from tests.support.data import frame_number, numbered_frames, reply, write_video
from tests.support.server import completion, error

FRAMES = numbered_frames(17)


@pytest.fixture
def tasks(data):
    return load_tasks(data)


@pytest.fixture
def reward(server):
    return ChecklistReward(ApiJudge("vlm", server.url))


@pytest.mark.parametrize(
    "video",
    [
        FRAMES,
        FRAMES / 255,
        list(FRAMES),
        [Image.fromarray(frame).convert("RGBA") for frame in FRAMES],
        torch.tensor(FRAMES),
        torch.tensor(FRAMES / 255, requires_grad=True).permute(0, 3, 1, 2),
        torch.tensor(FRAMES).permute(3, 0, 1, 2),
        list(torch.tensor(FRAMES).permute(0, 3, 1, 2)),
    ],
    ids=["uint8", "float", "arrays", "PIL", "THWC", "TCHW", "CTHW", "tensors"],
)
def test_frames_in_memory_reach_the_judge_as_their_file_does(
    reward, server, tasks, tmp_path, video
):
    path = str(write_video(tmp_path / "v.mp4", 17))
    assert reward(tasks[:2], [video, path], fps=16).rewards.tolist() == [1, 1]
    assert server.requests[0].jpegs == server.requests[1].jpegs


def test_a_batch_in_bfloat16(reward, server, tasks):
    batch = torch.tensor(np.stack([FRAMES] * 3) / 255).bfloat16()
    assert reward(tasks, batch, fps=16).rewards.tolist() == [1, 1, 1]
    assert list(map(frame_number, server.requests[0].images)) == [1, 5, 9, 13]


def test_a_decord_reader_brings_its_own_rate(reward, server, tasks, tmp_path):
    decord = pytest.importorskip("decord")
    reward(tasks[:1], [decord.VideoReader(str(write_video(tmp_path / "v.mp4", 25, fps=24)))])
    assert list(map(frame_number, server.requests[0].images)) == [2, 8, 14, 20]


def test_the_reward_equals_the_leaderboards_score(cli, reward, server, data, tasks, tmp_path):
    def by_the_last_byte_of_detail(request):
        bits = sum(map(sum, request.jpegs))
        misses = {id_: "no" for n, id_ in enumerate(("q02", "q03", "q05", "q06")) if bits >> n & 1}
        return completion(reply(**misses))

    server.respond = by_the_last_byte_of_detail
    videos = np.random.default_rng(0).integers(0, 256, (3, 9, 64, 64, 3), np.uint8)
    for task, frames in zip(tasks, videos, strict=True):
        (tmp_path / f"{task.id}.mp4").write_bytes(Clip(frames, 8).to_mp4())
    judge = ["--model", "vlm", "--base-url", server.url]
    cli("judge", "--data", data, "--videos", tmp_path, "--out", tmp_path / "v", *judge)
    board = cli("score", "--data", data, "--verdicts", tmp_path / "v", "--json").json["tasks"]

    result = reward(tasks, videos, fps=8)
    assert len(set(result.rewards)) > 1
    assert list(100 * result.rewards) == [board[task.id]["overall"] for task in tasks]
    for figure, values in result.scores.items():
        assert list(100 * values) == [board[task.id][figure] for task in tasks]


def test_a_failure_is_nan_with_its_reason(reward, server, tasks, tmp_path):
    server.respond = lambda r: error(400, "too big") if r.task == "t1_L1" else completion(reply())
    result = reward(tasks, [FRAMES, FRAMES, tmp_path / "absent.mp4"], fps=16)
    np.testing.assert_equal(result.rewards, [np.nan, 1, np.nan])
    np.testing.assert_equal(result.scores["core"], [np.nan, 1, np.nan])
    assert list(result.failures) == [0, 2]
    assert "too big" in result.failures[0]


def test_the_dense_term_changes_rewards_and_not_scores(server, tasks):
    server.respond = lambda _: completion(reply(q03="no", q04="no"))
    result = ChecklistReward(ApiJudge("vlm", server.url), dense=0.5)(tasks[:1], [FRAMES], fps=16)
    assert result.rewards[0] == pytest.approx(-0.5 * 2 / 4.25)
    assert result.scores["overall"][0] == 0


@pytest.mark.parametrize(
    ("video", "message"),
    [
        (FRAMES / 127.5 - 1, "from -1 to 1"),
        (FRAMES.astype(float), "from 0 to 255"),
        (FRAMES[0], "no single colour axis"),
        (np.zeros((3, 3, 8, 8)), "no single colour axis"),
        ([FRAMES[0], FRAMES[0, :8]], "one size"),
        ([], "at least one frame"),
    ],
)
def test_doubtful_frames_fail_alone_but_a_whole_batch_of_them_is_refused(
    reward, server, tasks, video, message
):
    with pytest.raises(InputError, match=message):
        reward(tasks[:2], [video, video], fps=16)
    assert server.requests == []
    result = reward(tasks[:2], [video, FRAMES], fps=16)
    np.testing.assert_equal(result.rewards, [np.nan, 1])
    assert message in result.failures[0]


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_diverged_video_fails_alone(reward, tasks, value):
    video = torch.tensor(FRAMES / 255)
    video[3, 0, 0] = value
    np.testing.assert_equal(reward(tasks[:2], [FRAMES, video], fps=16).rewards, [1, np.nan])
    assert "not finite" in reward(tasks[:1], [video.numpy()], fps=16).failures[0]


def test_a_frame_rate_is_never_guessed(reward, server, tasks, tmp_path):
    with pytest.raises(InputError, match="fps is None"):
        reward(tasks[:2], [write_video(tmp_path / "v.mp4"), FRAMES])
    assert server.requests == []


def test_each_video_needs_its_task(reward, tasks):
    with pytest.raises(InputError, match="3 tasks and 1 videos"):
        reward(tasks, [FRAMES], fps=16)
