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


def judge_hours(usage, parameters, replies=4):
    prefill = usage["input_tokens"] * 3 * parameters / 316e12
    return (prefill + usage["output_tokens"] * 4 * parameters / (replies * 2e12)) / 3600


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

    assert "hours on 1 GPU(s)" in ahead(open_model[0]).out
    assert ahead(open_model[0], "--judge.gpus", 0, "--json").json["served_judge"] is None
    assert ahead("a-hosted-model", "--json").json["served_judge"] is None
    assert ahead(data, "--json").json["served_judge"] is None


def test_the_total_hides_the_judge_only_behind_the_making_of_its_videos(train, open_model):
    folder, parameters = open_model
    flags = ["--judge.model", folder, "--judge.concurrency", 16, "--eval.limit", 1, "--dry-run"]
    flags += ["--data.level", "L1", "--train.objective", "nft", "--rollout.group-size", 32]
    # These GPUs are so quick that the judge's writing sets the pace.
    quick = train(*flags, "--tflops", 1e9, "--json").json
    served, alone = quick["served_judge"]["hours"], quick["rehearsal"]["wall_hours"]
    assert served > 100 * alone
    assert served <= quick["total_hours"] <= (served + alone) * (1 + 1e-9)

    # This judge keeps up, so the GPUs wait for the last 16 of a step's 64 verdicts. An evaluation
    # has under 16 videos, so they wait for all of its verdicts.
    slow = train(*flags, "--judge.gpus", 64, "--rollout.steps", 40, "--json").json
    training, evaluation = (
        judge_hours(slow[part], parameters, 16) / 64 for part in ("training", "evaluation")
    )
    waiting = slow["total_hours"] - slow["rehearsal"]["wall_hours"]
    assert waiting / (training / 4 + evaluation) == pytest.approx(1)


def test_plans_are_waited_for_in_full_at_the_speed_of_their_own_model(train, server, open_model):
    folder, parameters = open_model
    flags = ["--planner.model", folder, "--planner.base-url", server.url, "--planner.gpus", 2]
    flags += ["--rollout.stepwise", "true", "--data.level", "L2", "--eval.limit", 1, "--dry-run"]
    ahead = train(*flags, "--json").json
    hours = judge_hours(ahead["plans"], parameters) / 2
    waiting = ahead["total_hours"] - ahead["rehearsal"]["wall_hours"]
    assert (ahead["plans"]["requests"], ahead["served_judge"]) == (1, None)
    assert (ahead["served_planner"]["hours"] / hours, waiting / hours) == pytest.approx((1, 1))
    last = train(*flags).out.splitlines()[-1]
    assert last.startswith("In all") and "leaves out the wait for the judge," in last
