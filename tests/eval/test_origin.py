"""A folder holds one model's results, and every number knows what made it."""

import errno
import io
import json
import shutil
from collections import Counter
from unittest.mock import patch

import pytest
import torch

from labinstruct.cli import main
from labinstruct.files import locked
from labinstruct.models.lora import Lora
from labinstruct.models.registry import Model
from tests.support import sampling
from tests.support.data import TASKS, edit_json, reply, write_tasks, write_video
from tests.support.runs import arbitrary
from tests.support.server import JudgeServer, completion


@pytest.fixture(scope="module")
def one_server():
    """Another port would make it another judge."""
    with JudgeServer() as server:
        server.respond = arbitrary
        yield server


@pytest.fixture(scope="module")
def fresh(tmp_path_factory, tiny_wan, one_server):
    """A folder with data, an adapter, and one clean evaluation without and one with it."""
    folder = tmp_path_factory.mktemp("fresh")
    write_tasks(folder / "data", "t", ["L1", "L2", "L2"])
    lora = Lora(sampling.load(Model.find(str(tiny_wan()))), rank=4, alpha=4, seed=0)
    for weight in lora.weights.values():
        weight.data.normal_(0, 0.3, generator=torch.Generator().manual_seed(0))
    lora.save(folder / "adapter")
    for name, flags in {"base": [], "tuned": ["--lora", folder / "adapter"]}.items():
        places = ["--model", tiny_wan(), "--data", folder / "data", "--out", folder / name]
        judge = ["--judge.model", "vlm", "--judge.base-url", one_server.url]
        assert main(list(map(str, ["eval", *places, *judge, *flags]))) == 0
    return folder


class Commands:
    """The commands that share one evaluation's folder."""

    def __init__(self, cli, fresh, model, url, out):
        self.cli, self.out, self.url = cli, out, url
        self.model, self.data = ["--model", model], ["--data", fresh / "data"]
        self.tuned = ["--lora", fresh / "adapter"]

    def eval(self, *flags):
        judge = ["--judge.model", "vlm", "--judge.base-url", self.url]
        return self.cli(
            "eval", *self.model, *self.data, *judge, "--out", self.out, "--json", *flags
        )

    def generate(self, *flags):
        return self.cli("generate", *self.model, *self.data, "--out", self.out / "videos", *flags)

    def judge(self, *flags):
        places = ["--videos", self.out / "videos", "--out", self.out / "verdicts"]
        judge = ["--model", "vlm", "--base-url", self.url]
        return self.cli("judge", *self.data, *places, *judge, *flags)

    def score(self, folder="", *flags):
        return self.cli("score", "--verdicts", self.out / folder, *self.data, "--json", *flags)


@pytest.fixture
def do(cli, fresh, tiny_wan, one_server, tmp_path):
    return Commands(cli, fresh, tiny_wan(), one_server.url, tmp_path / "out")


def scores_in(folder):
    return json.loads((folder / "scores.json").read_text())


def test_a_second_command_on_a_folder_is_refused(do):
    with locked(do.out):
        assert "Another command is writing" in do.eval(*do.tuned).err
    with locked(do.out / "videos"):
        assert [do.eval().status, do.generate().status] == [2, 2]
    assert do.generate().status == 0
    with locked(do.out / "verdicts"):
        assert [do.eval().status, do.judge().status] == [2, 2]


def test_a_file_system_without_locks_is_named_with_a_remedy(do):
    with patch("fcntl.flock", side_effect=OSError(errno.ENOLCK, "No locks available")):
        result = do.eval()
    assert (result.status, str(do.out) in result.err, "another disk" in result.err) == (
        2,
        True,
        True,
    )


@pytest.mark.parametrize("has_fingerprints", [True, False])
def test_verdicts_of_replaced_videos_are_unjudged(
    cli, judge, server, data, videos, out, has_fingerprints
):
    assert judge().status == 0
    for number, task in enumerate(TASKS):
        write_video(videos / task / "video.mp4", frames=24 + 8 * number)
        if not has_fingerprints:
            edit_json(out / f"{task}.json", lambda verdicts: verdicts.pop("video_origin"))
    score = ["score", "--verdicts", out, "--data", data, "--json"]
    if has_fingerprints:
        assert cli(*score).json["coverage"]["judged"] == 0

    server.respond = lambda _: completion(reply(q03="no"), usage=(10**6, 0))
    assert judge("--max-total-tokens", 10**6, "--concurrency", 1).status == 1
    scores = cli(*score).json
    assert scores["coverage"] == {"judged": 1, "total": 3}
    assert scores["pooled"]["overall"] < 100
    assert all("replaced" in reason for reason in scores["unjudged"].values())


def test_a_rerun_opens_each_video_and_verdict_once_and_decodes_nothing(do, one_server):
    assert do.eval("--samples", 2).status == 0
    before, opened, open_ = scores_in(do.out), Counter(), io.open
    one_server.requests.clear()

    def counting(file, *arguments, **keywords):
        opened[str(file)] += 1
        return open_(file, *arguments, **keywords)

    with patch("io.open", counting), patch("av.open", side_effect=AssertionError("decoded")):
        assert do.eval("--samples", 2).json == before
    files = [*do.out.glob("videos/**/video.mp4"), *do.out.glob("verdicts/**/t?_L?.json")]
    counts = {file.relative_to(do.out).as_posix(): opened[str(file)] for file in files}
    assert (len(files), one_server.requests) == (12, [])
    # The first verdicts also say with which prompt the folder was begun.
    assert counts == dict.fromkeys(counts, 1) | {"verdicts/t1_L1.json": 2}
    assert max(opened[str(file)] for file in do.out.glob("videos/**/meta.json")) <= 3


def test_a_video_that_differs_in_any_byte_loses_its_verdicts(cli, judge, data, videos, out):
    video, padding = videos / "t1_L1/video.mp4", 2**20
    content = video.read_bytes() + (8 + padding).to_bytes(4) + b"free" + bytes(padding)
    video.write_bytes(content)
    assert judge().status == 0
    video.write_bytes(content[: padding // 4] + b"x" + content[padding // 4 + 1 :])
    scores = cli("score", "--verdicts", out, "--data", data, "--json").json
    assert list(scores["unjudged"]) == ["t1_L1"]
    assert judge("--json").json["usage"]["requests"] == 0  # its frames are the same
    assert cli("score", "--verdicts", out, "--data", data).status == 0


def test_two_models_cannot_share_a_folder(do, fresh):
    assert do.generate("--level", "L1").status == 0
    for command in (do.generate, do.eval):
        result = command("--level", "L2", *do.tuned)
        assert (result.status, "adapter None" in result.err) == (2, True)

    for task in TASKS[1:]:
        shutil.copytree(fresh / "tuned" / "videos" / task, do.out / "videos" / task)
    assert "one score cannot mix them" in do.judge().err
    shutil.copytree(fresh / "base" / "verdicts", do.out / "mixed")
    shutil.copy(fresh / "tuned" / "verdicts" / "t2_L2.json", do.out / "mixed")
    shutil.rmtree(do.out / "videos")
    assert "one score cannot mix them" in do.score("mixed").err


def test_one_level_after_the_other_gives_both(do, fresh):
    assert do.eval("--level", "L2").status == do.eval("--level", "L1").status == 0
    assert scores_in(do.out) == scores_in(fresh / "base")


def test_reduced_settings_keep_their_label_through_generate_judge_and_score(do):
    do.generate("--steps", 2), do.judge()
    assert "2 steps" in do.score("verdicts").json["labels"]


def test_score_uses_corrected_importances(cli, fresh, tmp_path):
    data = shutil.copytree(fresh / "data", tmp_path / "corrected")
    for file in data.glob("checklists/*"):
        file.write_text(file.read_text().replace("critical", "supplementary"))
    corrected, of_verdicts = (
        cli("score", "--verdicts", folder, "--data", data, "--json").json
        for folder in (fresh / "base", fresh / "base" / "verdicts")
    )
    assert corrected["tasks"] == of_verdicts["tasks"] != scores_in(fresh / "base")["tasks"]

    other = write_tasks(tmp_path / "other", "u", ["L1"])
    assert cli("score", "--verdicts", fresh / "base", "--data", other).status == 2


def test_results_on_other_instructions_are_not_compared(cli, do, fresh, tmp_path):
    data = shutil.copytree(fresh / "data", tmp_path / "rewritten")
    edit_json(min(data.glob("specs/*")), lambda spec: spec.update(prompt_for_gen="Do it well."))
    do.data = ["--data", data]
    assert do.eval().status == 0
    for command in ("compare", "leaderboard"):
        result = cli(command, fresh / "base", do.out)
        assert (result.status, "instruction" in result.err) == (2, True)
        assert cli(command, fresh / "base", fresh / "tuned").status == 0


def test_a_report_refuses_other_videos_than_were_judged(cli, fresh, tmp_path):
    command = ["report", fresh / "base/verdicts", "--data", fresh / "data", "--out", tmp_path]
    assert "is not the video that" in cli(*command, "--videos", fresh / "tuned/videos").err
    assert cli(*command, "--videos", fresh / "base/videos").status == 0


def test_an_evaluation_replaces_neither_a_run_nor_scores_on_other_tasks(do, fresh, tmp_path):
    shutil.copytree(fresh / "base", do.out)
    do.data = ["--data", write_tasks(tmp_path / "other", "u", ["L1"])]
    assert "holds scores on other tasks" in do.eval().err
    (do.out / "run.json").write_text("{}")
    assert "reserved for the run" in do.eval().err
    assert scores_in(do.out) == scores_in(fresh / "base")
