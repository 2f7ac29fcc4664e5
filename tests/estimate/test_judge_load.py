"""What `--dry-run` says of the GPUs that a served judge needs."""

import math
import shutil

import pytest
from transformers import AutoModelForImageTextToText

from tests.support.language import save_tiny_qwen_vl

pytestmark = pytest.mark.thorough


@pytest.fixture(scope="module")
def open_model(tmp_path_factory):
    """The folder of its configuration alone, and its number of float32 parameters."""
    folder = save_tiny_qwen_vl(tmp_path_factory.mktemp("judge"))
    weights = AutoModelForImageTextToText.from_pretrained(folder).parameters()
    parameters = sum(weight.numel() for weight in weights)
    (folder / "model.safetensors").unlink()
    return folder, parameters


def judge_hours(usage, parameters):
    prefill = usage["input_tokens"] * 3 * parameters / 316e12
    return (prefill + usage["output_tokens"] * 4 * parameters / (16 * 2e12)) / 3600


def test_the_judge_keeps_up_with_rollouts_and_with_evaluation(train, open_model):
    folder, parameters = open_model
    ahead = train("--judge.model", folder, "--dry-run", "--json", "--gpus", 3).json
    load = ahead["served_judge"]
    judging = [judge_hours(ahead[phase], parameters) for phase in ("training", "evaluation")]
    hours = {
        phase: pflop / 0.316 / 3600 / 3 for phase, pflop in ahead["rehearsal"]["pflop"].items()
    }
    busy = max(
        judging[0] / (hours["rollouts"] + hours["decoding"]), judging[1] / hours["evaluation"]
    )
    assert (load["gpu_hours"], load["busy_gpus"]) == pytest.approx((sum(judging), busy))
    assert (load["gpus"], load["gpus_per_copy"]) == (math.ceil(busy), 1)


def test_eval_gives_whole_copies_to_a_judge_that_is_too_large_for_one_gpu(
    cli, tiny_wan, data, server, open_model
):
    folder, parameters = open_model
    command = ["eval", "--model", tiny_wan(), "--data", data, "--dry-run", "--judge.model", folder]
    command += ["--judge.base-url", server.url, "--gpu-memory", 3 * parameters / 1e9]
    load = cli(*command, "--json").json["served_judge"]
    assert (load["gpus_per_copy"], load["gpus"] % 4) == (4, 0)
    assert load["busy_gpus"] <= load["gpus"] < load["busy_gpus"] + 4
    text = cli(*command).out
    assert f"It needs {load['gpus']:,} GPUs" in text
    assert f"an assumed {load['prefill_tokens_per_second']:,.0f} tokens a second" in text


def test_what_is_unknown_is_not_guessed(train, tiny_wan, open_model, tmp_path):
    partial = shutil.copytree(tiny_wan(), tmp_path / "partial")
    (partial / "vae" / "config.json").unlink()

    def load(judge):
        flags = ["--model.path", partial, "--judge.model", judge, "--dry-run", "--json"]
        return train(*flags).json["served_judge"]

    unrehearsed = load(open_model[0])
    assert (unrehearsed["gpus"], unrehearsed["gpu_hours"] > 0) == (None, True)
    assert load("a-hosted-model") is None
    assert load(tmp_path / "dev") is None
