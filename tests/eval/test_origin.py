"""A folder holds one model's results, and every number knows what made it."""

import errno
import io
import json
import shutil
from collections import Counter
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from random import Random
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
def fresh(tmp_path_factory, tiny_wan):
    """A folder with data, an adapter, and one clean evaluation without and one with it."""
    folder = tmp_path_factory.mktemp("fresh")
    write_tasks(folder / "data", "t", ["L1", "L2", "L2"])
    lora = Lora(sampling.load(Model.find(str(tiny_wan()))), rank=4, alpha=4, seed=0)
    for weight in lora.weights.values():
        weight.data.normal_(0, 0.3, generator=torch.Generator().manual_seed(0))
    lora.save(folder / "adapter")
    with JudgeServer() as server:
        server.respond = arbitrary
        for name, flags in {"base": [], "tuned": ["--lora", folder / "adapter"]}.items():
            places = ["--model", tiny_wan(), "--data", folder / "data", "--out", folder / name]
            judge = ["--judge.model", "vlm", "--judge.base-url", server.url]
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
def do(cli, fresh, tiny_wan, server, tmp_path):
    server.respond = arbitrary
    return Commands(cli, fresh, tiny_wan(), server.url, tmp_path / "out")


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


def test_a_rerun_opens_each_video_and_verdict_once_and_decodes_nothing(do, fresh, server):
    assert do.eval("--samples", 2).status == 0
    before, opened, open_ = scores_in(do.out), Counter(), io.open
    server.requests.clear()

    def counting(file, *arguments, **keywords):
        opened[str(file)] += 1
        return open_(file, *arguments, **keywords)

    with patch("io.open", counting), patch("av.open", side_effect=AssertionError("decoded")):
        assert do.eval("--samples", 2).json == before
    files = [*do.out.glob("videos/**/t?_L?/*"), *do.out.glob("verdicts/**/t?_L?.json")]
    # The first video's record and the first verdicts also say with what the folder was begun.
    twice = ["videos/t1_L1/meta.json", "verdicts/t1_L1.json"]
    counts = {file.relative_to(do.out).as_posix(): opened[str(file)] for file in files}
    assert (len(files), server.requests) == (18, [])
    assert counts == dict.fromkeys(counts, 1) | dict.fromkeys(twice, 2)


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


def test_reduced_settings_stay_marked_through_generate_judge_and_score(do):
    do.generate("--steps", 2), do.judge()
    assert any(
        "default steps: not comparable" in note for note in do.score("verdicts").json["notes"]
    )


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


def test_results_for_other_instructions_are_compared_with_a_note(cli, do, fresh, tmp_path):
    data = shutil.copytree(fresh / "data", tmp_path / "rewritten")
    edit_json(min(data.glob("specs/*")), lambda spec: spec.update(prompt_for_gen="Do it well."))
    do.data = ["--data", data]
    assert do.eval().status == 0
    for command in ("compare", "leaderboard"):
        assert "different instructions" in cli(command, fresh / "base", do.out).out
        assert "different instructions" not in cli(command, fresh / "base", fresh / "tuned").out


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


@contextmanager
def interrupted_at_write(number):
    replace, calls = Path.replace, count(1)

    def replace_or_interrupt(path, target):
        if next(calls) == number:
            raise KeyboardInterrupt
        return replace(path, target)

    with patch.object(Path, "replace", replace_or_interrupt):
        yield


@pytest.mark.thorough
@pytest.mark.parametrize("seeds", [range(4), pytest.param(range(4, 24), marks=pytest.mark.slow)])
def test_after_any_commands_and_accidents_a_score_is_that_of_a_fresh_run(
    do, fresh, tmp_path, seeds
):
    truth = {name: scores_in(fresh / name) for name in ("base", "tuned")}
    assert truth["base"]["tasks"] != truth["tuned"]["tasks"]
    by_adapter = {each["origin"].get("adapter"): each["tasks"] for each in truth.values()}
    by_video = {
        (fresh / name / "videos" / task / "video.mp4").read_bytes(): truth[name]["tasks"][task]
        for name in truth
        for task in TASKS
    }
    outcomes = []

    def check(result):
        if result.status not in (0, 1) or not result.out:
            outcomes.append("refused")
            return
        for task, metrics in result.json["tasks"].items():
            outcomes.append("scored")
            if (video := do.out / "videos" / task / "video.mp4").exists():
                assert metrics == by_video[video.read_bytes()]
            if origin := result.json["origin"]:
                assert metrics == by_adapter[origin.get("adapter")][task]

    def run_a_command(random):
        level = random.choice([[], ["--level", "L1"], ["--level", "L2"]])
        model = random.choice([[], [], do.tuned])
        with interrupted_at_write(random.choice([0, 0, random.randint(1, 12)])):
            if (kind := random.choice(["eval", "eval", "generate", "judge"])) == "judge":
                do.judge(*level)
                return
            result = getattr(do, kind)(*level, *model)
        if kind == "eval":
            check(result)
            if result.status == 0:
                assert result.json["origin"] == truth["tuned" if model else "base"]["origin"]

    def swap_in_a_file(random):
        task, source = random.choice(TASKS), fresh / random.choice(list(truth))
        video, meta = f"videos/{task}/video.mp4", f"videos/{task}/meta.json"
        for name in random.choice([[video], [video, meta], [f"verdicts/{task}.json"]]):
            (do.out / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, do.out / name)

    def delete_something(random):
        paths = [p for p in sorted(do.out.rglob("*")) if "cache" not in p.parts]
        if paths and (path := random.choice(paths)).is_dir():
            shutil.rmtree(path)
        elif paths:
            path.unlink()

    for seed in seeds:
        random, do.out = Random(seed), tmp_path / str(seed)
        for _ in range(8):
            random.choice([run_a_command, run_a_command, swap_in_a_file, delete_something])(random)
            check(do.score())
            check(do.score("verdicts"))
    assert min(outcomes.count("refused"), outcomes.count("scored")) > 2 * len(seeds)
