"""Short ways to a model's rollouts."""

import numpy as np
import torch

from labinstruct.models.loading import PLAIN, load_family
from labinstruct.models.placement import place
from labinstruct.train.config import GrpoSettings
from labinstruct.train.objectives.grpo import Grpo, Sde
from labinstruct.train.objectives.sampling import Sampler, denoise, draw, seeded
from labinstruct.train.update import advantages

CPU = torch.device("cpu")
NOISY_STEP = Sde(0.7)


def load(model, dtype="float32", loading=PLAIN, device=CPU):
    family = load_family(model, device, dtype, loading)
    place(family, model.spec, device, loading)
    return family


def flow_of(family, task, params):
    return family.flow(task, params, family.encode(task, params))


def without_noise(flow, *seeds):
    return denoise(flow, draw(flow, seeded(seeds)))


def with_noise(flow, seeds, window, noisy_step=NOISY_STEP, batch_size=99):
    """The latents, and the noisy steps as they were taken."""
    taken, sampler = [], Sampler(window, noisy_step, batch_size)
    return torch.cat(list(sampler.group(flow, 0, seeds, taken))), taken


def grpo_on(lora, window):
    return Grpo(GrpoSettings(kl=0), lora, Sampler(window, NOISY_STEP, batch_size=8), 1e-3)


def gain_from_training_for_redness(flow, lora, objective, steps, rate=2e-2):
    """On unseen noise, in standard errors."""

    def redness(latents):
        return [np.mean(clip.pixels @ np.array([1, 0, -1])) for clip in flow.decode(latents)]

    before = np.array(redness(without_noise(flow, *range(1000, 1016))))
    optimizer = torch.optim.AdamW(lora.weights.values(), lr=rate, weight_decay=0)
    for step in range(steps):
        record = []
        [latents] = objective.sample(flow, step, range(8 * step, 8 * step + 8), record)
        optimizer.zero_grad()
        for loss in objective.losses(
            flow, record, torch.tensor(advantages(redness(latents))), True
        ):
            loss.values.mean().backward()
        optimizer.step()
        objective.finish_step()
    gains = redness(without_noise(flow, *range(1000, 1016))) - before
    return gains.mean() / (gains.std(ddof=1) / np.sqrt(len(gains)))
