"""DiffusionNFT, CPS noise, the draw of tasks, and the work that a step saves."""

import math
from collections import Counter

import pytest
import torch
from diffusers import WanTransformer3DModel
from hypothesis import given
from hypothesis import strategies as st

from labinstruct.models.families.wan import Wan
from labinstruct.models.lora import Lora
from labinstruct.train.batch import drawn_steps
from labinstruct.train.objectives.art import Art, ArtSettings
from labinstruct.train.objectives.grpo import cps_step
from labinstruct.train.objectives.nft import Nft, NftSettings
from labinstruct.train.update import group_advantages
from tests.support.data import reply, write_tasks
from tests.support.families import MODELS
from tests.support.marks import slow_unless
from tests.support.runs import Run, arbitrary, assert_same_training
from tests.support.sampling import (
    flow_of,
    gain_from_training_for_redness,
    losses_of_group,
    rollout_settings,
    sample_group,
)
from tests.support.server import completion


class KnownFlow:
    """It knows the data and the noise that its latents were mixed from."""

    def __init__(self, sigmas, seed):
        self.sigmas, self.latent_mask = sigmas, torch.arange(6) > 1
        self.data, self.noise = torch.randn(2, 1, 6, generator=torch.Generator().manual_seed(seed))

    def velocity(self, latents, step):
        return self.noise - self.data


@given(st.floats(0.5, 1), st.floats(0.01, 0.49), st.floats(0.01, 1), st.integers(0, 2**32))
def test_cps_keeps_the_scheduled_amounts_of_data_and_noise(sigma, next_sigma, level, seed):
    flow = KnownFlow([sigma, next_sigma], seed)
    gaussian = cps_step(flow, torch.lerp(flow.data, flow.noise, sigma), 0, level)
    old_noise = math.sqrt(max(0, next_sigma**2 - gaussian.std**2))
    kept = torch.where(flow.latent_mask, old_noise, next_sigma)
    assert gaussian.std == pytest.approx(next_sigma * math.sin(level * math.pi / 2))
    torch.testing.assert_close(gaussian.mean, (1 - next_sigma) * flow.data + kept * flow.noise)


@pytest.mark.thorough
def test_a_run_with_cps_starts_at_ratio_one(train, run):
    assert train("--rollout.noise", "cps").status == 0
    assert [row["train/fresh_ratio_error"] for row in run.steps] == [0, 0]
    assert "adds no noise" in train("--rollout.noise", "cps", "--rollout.window-size", 4).err
    assert "Lower it" in train("--rollout.noise", "cps", "--rollout.noise-level", 1.5).err


@pytest.mark.thorough
@pytest.mark.parametrize("name", slow_unless(["5b"], MODELS))
def test_nft_raises_a_pixel_reward_in_every_family(tiny, name):
    family, task, params = tiny.load(name)
    lora = Lora(family, rank=4, alpha=12, seed=0)
    nft = Nft(NftSettings(kl=0), rollout_settings(range(2)), lora, velocity_tolerance=1e-3)
    flow = flow_of(family, task, params)
    assert gain_from_training_for_redness(flow, lora, nft, steps=10, rate=3e-3) > 3


def test_nft_samples_with_the_lagging_adapter_and_an_average_video_moves_nothing(tiny):
    family, task, params = tiny.load("5b")
    flow, lora = flow_of(family, task, params), Lora(family, rank=4, alpha=12, seed=0)
    nft = Nft(NftSettings(kl=0, lag=0.75), rollout_settings(range(1, 2)), lora, 1e-3)
    [start] = sample_group(nft, flow, 0, [1, 2])
    [loss] = nft.losses(flow, *start.examples, torch.zeros(2), on_policy=True)
    loss.values.sum().backward()
    assert all(weight.grad.abs().max() < 1e-6 for weight in lora.weights.values())

    before = {name: weight.detach().clone() for name, weight in lora.weights.items()}
    for weight in lora.weights.values():
        weight.data += 0.1
    assert torch.equal(sample_group(nft, flow, 0, [1, 2])[0].latents, start.latents)
    nft.finish_step()
    torch.testing.assert_close(nft.state, {name: old + 0.025 for name, old in before.items()})
    assert not torch.equal(sample_group(nft, flow, 0, [1, 2])[0].latents, start.latents)


@pytest.mark.thorough
def test_tasks_whose_groups_disagree_are_drawn_more_often(train, run, server, tmp_path):
    server.respond = lambda r: arbitrary(r) if r.task == "m1_L1" else completion(reply())
    flags = ["--data.train", write_tasks(tmp_path / "many", "m", ["L1"] * 4)]
    flags += ["--rollout.tasks-per-step", 4, "--eval.limit", 1]

    def draws(out, *more):
        assert train(*flags, *more, out=out).status == 0
        return Counter(task.name for task in out.glob("rollouts/*/*/*/*"))

    assert set(draws(tmp_path / "even").values()) == {2}
    revisiting = ["--rollout.revisit", 0.5, "--train.steps-per-round", 6]
    [(most, count), *others] = draws(run.path, *revisiting).most_common()
    assert (most, count > 6, len(others)) == ("m1_L1", True, 3)


@pytest.mark.thorough
def test_a_group_of_16_takes_198_passes_forward_and_2_backward(train, monkeypatch):
    monkeypatch.setattr("labinstruct.train.setup.preflight", lambda *_: None)
    forward, passes = WanTransformer3DModel.forward, Counter()

    def counted(model, hidden_states, **inputs):
        output = forward(model, hidden_states, **inputs)
        if "attention_kwargs" not in inputs:  # which only evaluation's stock pipeline passes
            passes["forward"] += len(hidden_states)
            if output.sample.requires_grad:
                output.sample.register_hook(lambda grad: passes.update(backward=len(grad)))
        return output

    monkeypatch.setattr(WanTransformer3DModel, "forward", counted)
    group = "group-size 16, tasks-per-step 1, steps 8, window-start 1, window-size 1, guidance 3"
    flags = [word for each in group.split(", ") for word in f"--rollout.{each}".split()]
    assert train(*flags, "--grpo.kl", 0, "--train.steps-per-round", 1).status == 0
    assert passes == {"forward": 2 * (2 + 16 * 6) + 2, "backward": 2}


@pytest.mark.thorough
def test_a_task_is_encoded_once_even_across_a_restart(train, run, tmp_path, monkeypatch):
    monkeypatch.setattr("labinstruct.train.setup.preflight", lambda *_: None)
    encode, encoded = Wan.encode, []
    monkeypatch.setattr(Wan, "encode", lambda *given: encoded.append(given[1].id) or encode(*given))
    short = ["--train.steps-per-round", 1, "--eval.limit", 1]
    train(*short)
    train(*short, "--train.rounds", 2)
    assert sorted(encoded) == ["train1_L1", "train2_L2"]

    for file in run.path.glob("encodings/*/*"):
        file.write_bytes(file.read_bytes()[:-9])
    train(*short, "--train.rounds", 3)
    afresh = Run(tmp_path / "afresh")
    train(*short, "--train.rounds", 3, "--rollout.keep-encodings", "false", out=afresh.path)
    assert len(encoded) == 2 + 2 + 6
    assert_same_training(run, afresh, 3)


@given(st.integers(2, 6), st.integers(1, 6), st.integers(0, 2**32))
def test_art_moves_the_predicted_data_along_the_covariance_however_a_group_is_batched(
    size, batch_size, seed
):
    class Linear:
        sigmas, latent_mask = (0.8, 0.3, 0), torch.arange(6) > 1
        shift = torch.zeros(6, requires_grad=True)

        def velocity(self, latents, step):
            return latents / 2 + self.shift

    flow, art = Linear(), Art(ArtSettings(), rollout_settings(range(1), batch_size), None, 1e-3)
    group = sample_group(art, flow, 0, range(seed, seed + size))
    rewards = torch.rand(size, generator=torch.Generator().manual_seed(seed))
    advantages = torch.tensor(group_advantages(rewards.tolist()))
    for loss in losses_of_group(art, flow, group, advantages):
        (loss.values.sum() / size).backward()

    x_0 = torch.cat([trajectory.latents for trajectory in group])
    covariance = torch.cov(torch.cat([rewards[None], x_0.T]))[0, 1:] * flow.latent_mask
    direction = covariance / covariance[2:].square().mean().sqrt()
    # Descent lowers the velocity along it, and data is x_t - sigma * velocity.
    torch.testing.assert_close(flow.shift.grad, 2 * 0.8 * direction / 4, atol=1e-3, rtol=0)


@pytest.mark.thorough
def test_art_raises_a_pixel_reward_in_a_model_with_sound(tiny):
    family, task, params = tiny.load("ltx", height=64, width=64)
    lora = Lora(family, rank=4, alpha=12, seed=0)
    art = Art(ArtSettings(), rollout_settings(range(2)), lora, velocity_tolerance=1e-3)
    flow = flow_of(family, task, params)
    assert gain_from_training_for_redness(flow, lora, art, steps=10, rate=3e-3) > 3


@given(st.integers(0, 3), st.integers(1, 8), st.integers(1, 9), st.integers(), st.integers(1, 99))
def test_the_updates_of_a_step_draw_the_windows_steps_equally_often(start, size, draws, seed, step):
    rollout = rollout_settings(range(start, start + size), window_draws=draws)
    drawn = [drawn_steps(rollout, seed, step, update) for update in range(size)]
    counts = Counter(each for steps in drawn for each in steps)
    assert counts == dict.fromkeys(rollout.window, min(draws, size))


@pytest.mark.thorough
@pytest.mark.parametrize("objective", ["grpo", "nft", "art"])
def test_one_draw_from_a_wide_window_trains_both_experts(train, run, tiny, objective):
    flags = ["--rollout.window-size", 4, "--rollout.window-draws", 1, "--eval.limit", 1]
    flags += ["--rollout.tasks-per-step", 4, "--train.updates-per-step", 4]
    flags += ["--train.steps-per-round", 1, "--train.objective", objective]
    assert train(*tiny.flags("a14b"), *flags).status == 0
    for expert in ("", "transformer_2"):
        assert all(weight.any() for weight in run.adapter(expert=expert).values())


@pytest.mark.thorough
def test_art_ignores_the_mean_that_clipping_leaves_in_the_advantages(train, tmp_path, monkeypatch):
    flags = ["--train.objective", "art", "--train.steps-per-round", 1, "--eval.limit", 1]
    runs = {mean: Run(tmp_path / str(mean)) for mean in (0, -1)}
    for mean, run in runs.items():
        advantages = [mean + each for each in (3, -1, -1, -1)]
        monkeypatch.setattr(
            "labinstruct.train.rollout.group_advantages", lambda *_, a=advantages: a
        )
        assert train(*flags, out=run.path).status == 0
    torch.testing.assert_close(runs[0].adapter(), runs[-1].adapter(), atol=0, rtol=0)
