import json
import shutil

import av
import pytest
from PIL import Image
from safetensors.torch import save_file

from labinstruct import load_tasks
from labinstruct.models.base import GenerationFailed
from labinstruct.models.families.wan import Wan
from labinstruct.models.registry import Model
from labinstruct.models.settings import GenerationSettings
from tests.support.data import write_json
from tests.support.server import error

WEIGHTS = "pytorch_lora_weights.safetensors"


@pytest.fixture
def generate(cli, tiny_wan, data, tmp_path):
    def run(*flags, out=tmp_path / "videos", model=None):
        return cli("generate", "--model", model or tiny_wan(), "--data", data, "--out", out, *flags)

    return run


@pytest.fixture
def evaluate(cli, tiny_wan, recipe, server, tmp_path):
    places = ["--model", tiny_wan(), "--data", recipe.parent / "test", "--out", tmp_path / "eval"]
    judge = ["--judge.model", "vlm", "--judge.base-url", server.url]
    return lambda *flags: cli("eval", *places, *judge, *flags)


def shape(video):
    with av.open(video) as container:
        stream = container.streams.video[0]
        return stream.frames, stream.height, stream.width, stream.average_rate


def test_settings_come_from_the_models_folder_and_then_from_flags(generate, tmp_path):
    assert generate().status == 0
    assert shape(tmp_path / "videos/t1_L1/video.mp4") == (5, 64, 64, 8)
    assert shape(tmp_path / "videos/t2_L2/video.mp4") == (9, 64, 64, 8)
    generate("--frames", 13, "--height", 80, "--width", 80, "--level", "L1", out=tmp_path / "b")
    assert [shape(video) for video in tmp_path.glob("b/*/video.mp4")] == [(13, 80, 80, 8)]


@pytest.mark.parametrize(
    ("photo", "size"),
    [((832, 480), (832, 480)), ((1920, 1080), (832, 464)), ((600, 800), (544, 720))],
)
def test_without_settings_of_its_own_a_model_gets_the_papers(tiny_wan, data, tmp_path, photo, size):
    shutil.copytree(tiny_wan("a14b"), tmp_path / "m", ignore=shutil.ignore_patterns("*.toml"))
    model, task = Model.find(str(tmp_path / "m")), load_tasks(data)[1]
    Image.new("RGB", photo).save(task.first_frame)
    params = model.params(task, model.complete(GenerationSettings(negative_prompt="")))
    assert (params.frames, params.fps, params.steps, params.guidance, params.shift) == (
        193,
        16,
        30,
        5,
        5,
    )
    assert (params.width, params.height) == size


def test_a_rerun_makes_only_what_is_missing_and_makes_it_the_same(generate, tmp_path):
    generate()
    kept, lost = (tmp_path / "videos" / task / "video.mp4" for task in ("t1_L1", "t3_L2"))
    written, content = kept.stat().st_mtime_ns, lost.read_bytes()
    lost.unlink()
    assert generate().status == 0
    assert (kept.stat().st_mtime_ns, lost.read_bytes()) == (written, content)


@pytest.mark.parametrize(
    ("fault", "status", "made", "said"),
    [
        (GenerationFailed("blocked"), 1, ["t1_L1", "t3_L2"], "Failed: t2_L2: blocked"),
        (KeyboardInterrupt(), 130, ["t1_L1"], "interrupted"),
    ],
)
def test_a_failure_costs_one_task_and_an_interruption_keeps_what_is_done(
    generate, tmp_path, monkeypatch, fault, status, made, said
):
    def faulty(family, task, params, seed):
        if task.id == "t2_L2":
            raise fault
        return working(family, task, params, seed)

    working, out = Wan.generate, tmp_path / "videos"
    with monkeypatch.context() as patch:
        patch.setattr(Wan, "generate", faulty)
        result = generate("--steps", 1)
    assert (result.status, said in result.err) == (status, True)
    assert sorted(video.parent.name for video in out.glob("*/*.mp4")) == made

    assert generate("--steps", 1).status == 0
    assert {file.name for file in out.glob("t2_L2/*")} == {"meta.json", "video.mp4"}


def test_a_video_is_kept_whose_record_has_only_the_first_releases_keys(generate, tmp_path):
    generate("--level", "L1")
    meta = tmp_path / "videos/t1_L1/meta.json"
    keys = (
        "format seed model revision adapter instruction first_frame height width frames fps "
        "steps guidance shift negative_prompt text_tokens"
    )
    record = json.loads(meta.read_text())
    write_json(meta, {key: record[key] for key in keys.split()})
    assert generate("--level", "L1").status == 0
    assert "made with vae_tiling" in generate("--level", "L1", "--vae-tiling", "true").err


@pytest.mark.parametrize(("flag", "message"), [("--steps", "steps 4, not 3"), ("--seed", "seed 0")])
def test_videos_of_other_settings_are_neither_kept_nor_replaced(generate, flag, message):
    generate()
    result = generate(flag, 3)
    assert result.status == 2
    assert message in result.err


def test_other_weights_under_the_same_name_do_not_inherit_videos(generate, tiny_wan, tmp_path):
    model = shutil.copytree(tiny_wan(), tmp_path / "model")
    generate(model=model)
    shutil.copytree(tiny_wan("a14b") / "transformer_2", model / "transformer", dirs_exist_ok=True)
    assert "made with revision" in generate(model=model).err


def test_bad_input_is_refused_before_anything_is_written(generate, data, tmp_path):
    results = {
        "4n + 1": generate("--frames", 6),
        "multiple of 16": generate("--height", 20),
        "steps is '0'": generate("--steps", 0),
        "holds no pytorch_lora_weights": generate("--lora", tmp_path),
        "not a diffusers pipeline": generate(model=tmp_path / "absent"),
    }
    (data / "first_frames" / "t3_L2.jpg").write_bytes(b"no picture")
    results["t3_L2.jpg is not a readable picture"] = generate()
    (data / "first_frames" / "t3_L2.jpg").unlink()
    results["first frame of 1 of 3 tasks is missing"] = generate()
    for message, result in results.items():
        assert (result.status, message in result.err) == (2, True), result.err
    assert not (tmp_path / "videos").exists()


@pytest.mark.thorough
def test_an_adapter_that_would_not_take_effect_is_refused(generate, train, run, tiny_wan):
    train()
    lora = ["--lora", run.checkpoint()]
    assert "for each expert" in generate(*lora, model=tiny_wan("a14b")).err
    file, tensors = run.checkpoint() / WEIGHTS, run.adapter()
    for spoilt in (
        {key.removeprefix("transformer."): value for key, value in tensors.items()},
        tensors | {key.replace(".0.", ".7.", 1): value.clone() for key, value in tensors.items()},
    ):
        save_file({key: value.clone() for key, value in spoilt.items()}, file)
        assert generate(*lora).status == 2
    file.write_bytes(file.read_bytes()[:-9])
    assert "cut off" in generate(*lora).err


@pytest.mark.thorough
def test_eval_gives_a_checkpoint_the_score_that_training_gave_it(train, run, evaluate, tmp_path):
    train("--seed", 5)
    result = evaluate("--lora", run.checkpoint(), "--json")
    assert result.status == 0
    assert result.json == json.loads((run.path / "eval/round-0001/test/scores.json").read_text())
    assert result.json == json.loads((tmp_path / "eval/scores.json").read_text())
    assert evaluate().status == 2  # the base model must not inherit the adapter's videos


def test_eval_of_one_level_asks_nothing_twice(evaluate, server):
    assert evaluate("--level", "L2", "--json").json["coverage"] == {"judged": 1, "total": 1}
    server.requests.clear()
    assert evaluate().status == 0
    assert [request.task for request in server.requests] == ["test1_L1"]


def test_eval_tries_the_judge_before_it_generates(evaluate, server, tmp_path):
    server.respond = lambda _: error(400)
    assert evaluate().status == 2
    assert not (tmp_path / "eval").exists()


@pytest.mark.thorough
def test_a_limit_chooses_the_tasks_of_a_run_with_that_limit(evaluate, train, run):
    assert "limit" in evaluate("--limit", 0).err
    [task] = evaluate("--limit", 1, "--json").json["tasks"]
    train("--eval.limit", 1, "--train.steps-per-round", 1)
    assert [video.name for video in run.path.glob("eval/round-0000/test/videos/*/")] == [task]
