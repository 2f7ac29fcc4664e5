"""What `--dry-run` says of a served judge's hours."""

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


def test_the_hours_follow_from_the_tokens_and_need_no_rehearsal(train, unrehearsable, open_model):
    folder, parameters = open_model
    flags = [*unrehearsable, "--judge.model", folder, "--judge.gpus", 4]
    ahead = train(*flags, "--dry-run", "--json").json
    served, gpu_hours = ahead["served_judge"], judge_hours(ahead, parameters)
    assert (ahead["rehearsal"], served["parameters"]) == (None, parameters)
    assert (served["gpu_hours"] / gpu_hours, served["hours"] / gpu_hours) == pytest.approx(
        (1, 0.25)
    )


def test_eval_gives_them_too_and_guesses_nothing_that_is_unknown(cli, data, server, open_model):
    def ahead(judge, *flags):
        command = ["eval", "--model", "seedance2.0", "--data", data, "--dry-run", *flags]
        return cli(*command, "--judge.model", judge, "--judge.base-url", server.url)

    assert "hours with judge.gpus = 1" in ahead(open_model[0]).out
    assert ahead(open_model[0], "--judge.gpus", 0, "--json").json["served_judge"] is None
    assert ahead("a-hosted-model", "--json").json["served_judge"] is None
    assert ahead(data, "--json").json["served_judge"] is None
