"""Training with a GPU's rules on devices and precisions, which a CPU does not have."""

import gc
import subprocess
import sys

import pytest
import torch

from labinstruct.estimate.accelerator import DEVICE, FakeAccelerator, NeedsValues
from labinstruct.models.families import wan
from tests.support.accelerator import on_fake_accelerator
from tests.support.data import write_clips
from tests.support.families import MODELS, USERS_FAMILIES
from tests.support.marks import slow

pytestmark = pytest.mark.thorough

SMALL = (
    "--train.steps-per-round 1 --rollout.tasks-per-step 1 --rollout.group-size 2 --eval.limit 1 "
    "--rollout.steps 2 --eval.steps 2 --data.level L1 --model.gradient-checkpointing true"
)


@pytest.fixture
def train_on_accelerator(train, tiny, monkeypatch):
    # Without values, all videos are alike, and their group would tie.
    monkeypatch.setattr("labinstruct.train.rollout.group_advantages", lambda *_: [1.0, -1.0])

    def run(name, *flags):
        guided = [] if name == "minimax" else ["--rollout.guidance", 3, "--eval.guidance", 3]
        with on_fake_accelerator():
            return train(*tiny.flags(name), *SMALL.split(), *guided, *flags)

    return run


@pytest.mark.parametrize("objective", ["grpo", slow("nft")])
@pytest.mark.parametrize("name", [*MODELS, *USERS_FAMILIES])
def test_every_family_trains_in_bfloat16(train_on_accelerator, run, name, objective):
    result = train_on_accelerator(name, "--train.objective", objective)
    assert result.status == 0, result.err
    assert [row["train/updates"] for row in run.steps] == [1]
    assert {weight.dtype for weight in run.adapter().values()} == {torch.float32}


@pytest.mark.parametrize(
    ("name", "objective"), [("a14b", "art"), ("5b", "sft"), ("ltx", "sft"), ("minimax", "sft")]
)
def test_so_do_art_and_supervised_training(train_on_accelerator, run, recipe, name, objective):
    write_clips(recipe.parent / "train")
    slowed = ["--sft.max-speed-ratio", 10] * (name == "minimax")  # its shortest video lasts 5 s
    result = train_on_accelerator(name, "--train.objective", objective, *slowed)
    assert result.status == 0, result.err
    assert [row["train/updates"] for row in run.steps] == [1]


@pytest.mark.parametrize("objective", ["art", slow("grpo"), slow("nft")])
def test_a_steps_rollouts_wait_on_the_host(train, tmp_path, monkeypatch, objective):
    monkeypatch.setattr("labinstruct.train.rollout.group_advantages", lambda *_: [1.0, -1.0])
    flags = [*SMALL.split(), "--train.objective", objective, "--train.updates-per-step", 1]
    peaks = []
    for groups in (2, 3):
        gc.collect()
        with on_fake_accelerator() as accelerator:
            result = train(*flags, "--rollout.tasks-per-step", groups, out=tmp_path / str(groups))
        assert result.status == 0, result.err
        peaks.append(accelerator.peak_bytes)
    assert peaks[0] == peaks[1]


def test_a_run_resumes_on_it(train_on_accelerator, run):
    for rounds in (1, 2):
        result = train_on_accelerator("a14b", "--train.objective", "nft", "--train.rounds", rounds)
        assert result.status == 0, result.err
    assert [row["train/updates"] for row in run.steps] == [1, 1]


@pytest.mark.parametrize(
    ("attribute", "spoil", "message"),
    [
        ("_photo_latents", lambda latents: latents.cpu(), "both the accelerator and the CPU"),
        ("_clip_features", lambda features: features.half(), "different precisions"),
    ],
)
def test_a_tensor_in_the_wrong_place_or_precision_fails(
    train_on_accelerator, monkeypatch, attribute, spoil, message
):
    start = wan.WanFlow.__init__

    def spoilt(flow, *arguments):
        start(flow, *arguments)
        setattr(flow, attribute, spoil(getattr(flow, attribute)))

    monkeypatch.setattr(wan.WanFlow, "__init__", spoilt)
    with pytest.raises(RuntimeError, match=message):
        train_on_accelerator("2.1")


def test_noise_cannot_be_drawn_on_it_from_a_generator_of_the_cpu():
    with FakeAccelerator(), pytest.raises(RuntimeError, match="generator"):
        torch.randn(3, device=DEVICE, generator=torch.Generator())


def test_it_counts_flops_and_live_bytes():
    with FakeAccelerator() as accelerator:
        x = torch.empty(1000, 2000, device=DEVICE)
        for _ in range(3):
            y = (x @ x.T)[:10]  # a view keeps all of its tensor alive
        assert (accelerator.flops, accelerator.live_bytes) == (3 * 4e9, 8e6 + 4e6)
        del x, y
    assert (accelerator.live_bytes, accelerator.peak_bytes) == (0, 8e6 + 2 * 4e6)


def test_attention_takes_memory_in_proportion_to_the_tokens():
    with FakeAccelerator() as accelerator:
        x = torch.empty(1, 8, 50_000, 64, device=DEVICE, dtype=torch.bfloat16, requires_grad=True)
        torch.nn.functional.scaled_dot_product_attention(x, x, x).sum().backward()
    assert accelerator.flops == 3.5 * 4 * 8 * 50_000**2 * 64
    assert accelerator.peak_bytes < 10 * x.nbytes


def test_it_knows_the_values_that_no_weight_decides_and_guesses_no_index():
    weight = torch.empty(4, device=DEVICE)
    with FakeAccelerator():
        steps = torch.tensor([9, 5, 1, 0], device=DEVICE)
        steps[1:] += 2
        assert (steps > 2).nonzero().flatten().tolist() == [0, 1, 2]
        assert weight[steps > 3].shape == (2,)
        steps[0] = weight.argmax()
        with pytest.raises(NeedsValues):
            steps.tolist()


def test_it_leaves_torch_as_it_was():
    script = """
import torch
from labinstruct.estimate.accelerator import FakeAccelerator

with FakeAccelerator(), torch.device("meta"):
    torch.ones(1)
with torch.device("meta"):
    assert torch.tensor([1]).is_meta
"""
    subprocess.run([sys.executable, "-c", script], check=True)
