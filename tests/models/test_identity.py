"""A model is known by all its files and by its precision."""

import json
import shutil

import pytest

from labinstruct.models.host_memory import dtype_name
from labinstruct.models.registry import Model
from labinstruct.models.settings import LoadingSettings
from tests.support.data import edit_json

SHORT = ["--train.rounds", 1, "--train.steps-per-round", 1, "--rollout.tasks-per-step", 1]
WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"


@pytest.fixture
def model(tiny_wan, tmp_path, monkeypatch):
    monkeypatch.setattr("labinstruct.models.identity.TAIL_BYTES", 64)  # as if the files were large
    return shutil.copytree(tiny_wan(), tmp_path / "model")


@pytest.fixture
def evaluate(cli, model, data, server, tmp_path):
    def run(*flags, model=model):
        places = ["--model", model, "--data", data, "--out", tmp_path / "eval", "--level", "L1"]
        return cli("eval", *places, "--judge.model", "vlm", "--judge.base-url", server.url, *flags)

    return run


def change_a_weight(model):
    content = bytearray((model / WEIGHTS).read_bytes())
    content[len(content) // 3] ^= 1
    (model / WEIGHTS).write_bytes(content)


def as_released(record):
    for key in ("model_content", "dtype", "cuts_inputs"):
        del record[key]
    record["format"] = 2


def test_other_weights_configuration_tokenizer_or_precision_is_refused(evaluate, model, tmp_path):
    assert evaluate().status == 0
    changes = {
        "weights": change_a_weight,
        "scheduler": lambda m: edit_json(
            m / "scheduler/scheduler_config.json", lambda config: config.update(shift=9)
        ),
        "tokenizer": lambda m: edit_json(
            m / "tokenizer/tokenizer.json", lambda words: words.update(normalizer=None)
        ),
    }
    for name, change in changes.items():
        change(other := shutil.copytree(model, tmp_path / name))
        result = evaluate(model=other)
        assert (result.status, "other weights, configuration" in result.err) == (2, True), name
    assert "dtype 'float32', not 'bfloat16'" in evaluate("--dtype", "bfloat16").err

    (model / "README.md").write_text("A card changes no video.")
    assert evaluate("--dtype", "float32", model=model.rename(tmp_path / "moved")).status == 0


def test_videos_without_that_record_adopt_the_first_model_that_reuses_them(
    evaluate, model, server, tmp_path
):
    evaluate()
    edit_json(meta := tmp_path / "eval/videos/t1_L1/meta.json", as_released)
    for verdicts in tmp_path.glob("eval/verdicts/*.json"):
        edit_json(verdicts, lambda stored: stored["video_origin"]["maker"].pop("model_content"))
    made = meta.with_name("video.mp4").stat().st_mtime_ns
    server.requests.clear()
    assert (evaluate().status, server.requests) == (0, [])
    assert meta.with_name("video.mp4").stat().st_mtime_ns == made

    change_a_weight(model)
    assert evaluate().status == 2


def test_a_run_adopts_its_model_and_then_refuses_another(train, run, model):
    flags = ["--model.path", model, "--eval.limit", 1, *SHORT]
    assert train(*flags).status == 0
    edit_json(record := run.path / "run.json", as_released)
    assert train(*flags).status == 0
    assert json.loads(record.read_bytes())["dtype"] == "float32"

    change_a_weight(model)
    result = train(*flags)
    assert (result.status, "the content of model.path changed" in result.err) == (2, True)


def test_a_machine_without_a_gpu_names_the_precision_that_a_large_model_runs_in(model, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("labinstruct.models.host_memory.MAX_PARAMETERS_ON_A_CPU", 100)
    large = Model.find(str(model))
    assert dtype_name(large, LoadingSettings()) == "bfloat16"
    assert dtype_name(large, LoadingSettings(device="cpu")) == "float32"
