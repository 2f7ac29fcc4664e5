import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from labinstruct import load_tasks
from labinstruct.models.registry import Model
from labinstruct.models.settings import GenerationSettings
from labinstruct.train.objectives.grpo import Gaussian, sde_step
from tests.support import sampling
from tests.support.sampling import (
    flow_of,
    with_noise,
    without_noise,
)


@pytest.fixture
def wan(tiny_wan, data):
    def load(variant, **settings):
        model, task = Model.find(str(tiny_wan(variant))), load_tasks(data)[1]
        params = model.params(task, model.complete(GenerationSettings(**settings)))
        return sampling.load(model), task, params

    return load


def test_a_video_depends_on_its_seed_and_not_on_its_batch(wan):
    family, task, params = wan("plain")
    flow = flow_of(family, task, params)
    together, steps = with_noise(flow, [1, 2], range(1, 3))
    alone, _ = with_noise(flow, [2], range(1, 3))
    torch.testing.assert_close(together[1], alone[0], atol=1e-4, rtol=0)
    assert not torch.allclose(together[0], together[1], atol=0.1)
    assert [step.step for step in steps] == [1, 2]
    assert [len(step.x_t) for step in steps] == [1, 2]


def test_unipcs_first_sigma_does_not_blow_up_the_noise(wan):
    family, task, params = wan("unipc", steps=10)
    flow = flow_of(family, task, params)
    assert 0.999 < flow.sigmas[0] < 1
    _, [taken] = with_noise(flow, [1], range(1))
    assert sde_step(flow, taken.x_t, 0, level=0.7).std == pytest.approx(0.7, abs=0.01)


@given(st.integers(0, 2**32), st.floats(0.05, 2))
def test_log_probability_and_kl_are_those_of_a_normal_distribution(seed, std):
    mean, other, point = torch.randn(3, 2, 4, 5, generator=torch.Generator().manual_seed(seed))
    mask = torch.ones(4, 5, dtype=torch.bool)
    ours, normal = Gaussian(mean, std, mask, mean), torch.distributions.Normal(mean, std)
    kl = torch.distributions.kl_divergence(normal, torch.distributions.Normal(other, std))
    torch.testing.assert_close(ours.log_prob(point), normal.log_prob(point).mean((1, 2)))
    torch.testing.assert_close(ours.kl(Gaussian(other, std, mask, other)), kl.mean((1, 2)))


@dataclass
class ExactFlow:
    """The true velocity for data drawn from N(2, 0.5²)."""

    sigmas = np.linspace(1, 0, 401).tolist()
    latent_mask = torch.ones(20_000, dtype=torch.bool)

    def velocity(self, latents, step):
        s = self.sigmas[step]
        slope = (s - (1 - s) * 0.25) / (s**2 + (1 - s) ** 2 * 0.25)
        return slope * (latents - (1 - s) * 2) - 2


@pytest.mark.parametrize("noise_level", [0.3, 1.0])
def test_noisy_steps_keep_the_distribution_of_the_flow(noise_level):
    latents, _ = with_noise(ExactFlow(), [1], range(400), noise_level=noise_level)
    plain = without_noise(ExactFlow(), 0)
    assert math.isclose(latents.mean(), 2, abs_tol=0.02)
    assert math.isclose(latents.std(), 0.5, abs_tol=0.02)
    assert (latents - plain).std() > 0.1
