"""Take the run's largest passes at its start, so that a lack of memory costs only minutes."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import cast

import torch

from labinstruct.distributed.torch_world import TorchWorld
from labinstruct.errors import InputError
from labinstruct.models.base import EncodesVideos, GenerationFailed
from labinstruct.models.settings import largest
from labinstruct.train.batch import contiguous
from labinstruct.train.objectives.sampling import sample_noise, seeded
from labinstruct.train.plan import EvaluationPlan, Plan
from labinstruct.train.policy import Policy
from labinstruct.train.references import read_reference


def preflight(plan: Plan, policy: Policy, world: TorchWorld) -> None:
    """Call it before the optimiser has any state. It changes no weight, and writes nothing."""
    weights = policy.lora.weights.values()
    with _naming_the_pass("The adapter's optimiser", "lora.rank"):
        moments = [torch.zeros_like(weight) for weight in weights for _ in range(2)]
        for weight in weights:
            weight.grad = torch.zeros_like(weight)
    _train_on_the_largest_rollout(plan, policy)
    for weight in weights:
        weight.grad = None
    for planned in plan.evaluation_plans:
        world.barrier()  # if a rank has failed, the others learn it here, and not within a pass
        _generate_the_largest_evaluation_video(planned, policy)
    del moments
    world.barrier()


def _train_on_the_largest_rollout(plan: Plan, policy: Policy) -> None:
    settings = plan.recipe.rollout
    task, params = largest(plan.training_tasks, plan.rollout_params)
    with _naming_the_pass(f"A training pass at {params.dimensions}", "rollout.height and width"):
        flow = policy.family.flow(task, params, contiguous(policy.family.encode(task, params)))
        if plan.recipe.is_supervised:
            video = read_reference(plan, task).to(flow.latent_mask.device)
            latents = cast(EncodesVideos, policy.family).encode_video(flow, video)
            flow.velocity(latents, 0).square().mean().backward()
            return
        latents = sample_noise(flow, seeded(range(min(settings.batch_size, settings.group_size))))
        flow.velocity(latents, settings.window.start).square().mean().backward()
        flow.decode(latents)


def _generate_the_largest_evaluation_video(planned: EvaluationPlan, policy: Policy) -> None:
    task, params = largest(planned.tasks, planned.clip_params)
    brief = params.model_copy(update={"steps": planned.model.spec.min_steps})
    keys = f"{planned.table}.height and width"
    with _naming_the_pass(f"An evaluation pass at {params.dimensions}", keys):
        policy.family.generate(task, brief, seed=0)


@contextmanager
def _naming_the_pass(what: str, keys: str) -> Iterator[None]:
    try:
        with suppress(GenerationFailed):  # a safety checker's refusal is no fault of the run's
            yield
    except torch.OutOfMemoryError as error:
        raise InputError(
            f"{what} does not fit on the GPU, so no round was begun. Run the same command with "
            f"--dry-run and --gpu-memory for advice on saving memory, or lower {keys}. {error}"
        ) from None
