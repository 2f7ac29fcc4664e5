"""Short cuts to a run's test curve in the hard lab, since a comparison needs many runs.

The rollouts, rewards and updates are the trainer's. But no video or verdict is written to disk, dev
is not evaluated, and the test videos are sampled in one batch for each level.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from labinstruct.data.task import Level, Task
from labinstruct.distributed.torch_world import TorchWorld
from labinstruct.models.families.wan import WanFlow
from labinstruct.reward.scoring import score
from labinstruct.seeds import derive_seed
from labinstruct.sim.demo import prepare_demo
from labinstruct.sim.judge import NoisyJudge, SimJudge
from labinstruct.sim.labs import HARD
from labinstruct.train.curriculum import Curriculum
from labinstruct.train.monitor.collapse import thumbnails
from labinstruct.train.objectives.sampling import denoise, sample_noise, seeded
from labinstruct.train.plan import Plan
from labinstruct.train.policy import Policy
from labinstruct.train.recipe_file import load_recipe
from labinstruct.train.references import References
from labinstruct.train.rollout import Rollouts
from labinstruct.train.update import Updater, group_advantages
from labinstruct.video.sampling import sample

Changes = dict[str, Any]
WORLD = TorchWorld(torch.device("cpu"))


@dataclass(frozen=True)
class Point:
    """A run after some steps."""

    flops: float
    judge_calls: int
    pooled: float
    level_2: float


class RolloutsInMemory(Rollouts):
    def _save_and_judge(self, slot: int, member: int, clip: Any) -> None:
        self._thumbnails[slot, member] = thumbnails(clip)
        self._verdicts[slot, member] = verdicts = Future()
        verdicts.set_result(NoisyJudge().answer(self.tasks[slot], sample(clip)))


class Lab:
    def __init__(self, folder: Path, seed: int) -> None:
        self._folder, self._keys = folder, prepare_demo(folder, seed, {}, HARD)
        self._encodings: dict[str, Any] = {}
        self._base: Point | None = None

    def curve(self, changes: Changes, points: int) -> list[Point]:
        """Train with these changes to hard.toml. The base model is one more point, at the start."""
        recipe = load_recipe(HARD.recipe, self._keys | changes)
        plan = Plan.of(recipe, self._folder / "scratch")
        policy, curriculum = Policy.load(plan, WORLD), Curriculum(plan)
        updater = Updater(policy.lora, policy.objective, recipe.train, WORLD)
        self._base = self._base or Point(0, 0, *self._test_scores(plan, policy))
        curve, flops, calls = [self._base], [], 0
        for step in range(1, plan.steps + 1):
            batch_of = (plan, policy, WORLD, step, curriculum.draw(step))
            with counting(flops):
                if recipe.is_supervised:
                    clips = References(*batch_of)
                    updater.update(step, clips, clips.encode())
                else:
                    rollouts = RolloutsInMemory(*batch_of, evaluator=None, round=1)
                    rollouts.sample()
                    rewards = [group.totals for group in rollouts.rewards()]
                    updater.update(step, rollouts, [group_advantages(each) for each in rewards])
                    calls += sum(map(len, rewards))
            if step % (plan.steps // points) == 0:
                curve.append(Point(sum(flops), calls, *self._test_scores(plan, policy)))
        return curve

    def _test_scores(self, plan: Plan, policy: Policy) -> tuple[float, float]:
        level_1, level_2 = (
            self._overalls(plan, policy, [t for t in plan.held_out["test"] if t.level is level])
            for level in Level
        )
        return fmean(level_1 + level_2), fmean(level_2)

    def _overalls(self, plan: Plan, policy: Policy, tasks: Sequence[Task]) -> list[float]:
        family, params = policy.family, plan.evaluation_params(tasks[0])
        for task in tasks:
            if task.id not in self._encodings:
                self._encodings[task.id] = family.encode(task, params)
        encodings = [self._encodings[task.id] for task in tasks]
        # A flow is conditioned on one task, but its tensors can hold a batch of them.
        flow = family.flow(tasks[0], params, encodings[0])
        flow._texts = torch.stack([each["texts"] for each in encodings]).unbind(1)
        flow._photo_latents = torch.cat([each["photo"] for each in encodings])
        seeds = [derive_seed(plan.recipe.eval.seed, "evaluation", task.id) for task in tasks]
        clips = flow.decode(denoise(flow, sample_noise(flow, seeded(seeds))))
        answers = map(SimJudge().answer, tasks, map(sample, clips))
        return [100 * score(each).overall for each in answers]


_FLOPS_BY_KIND: dict[Any, int] = {}


@contextmanager
def counting(flops: list[int]) -> Iterator[None]:
    """Add the transformer's FLOPs in each pass, with its backward pass, to the list.

    Counting every operation is slow, so each kind of pass is counted when it first occurs.
    """
    velocity = WanFlow.velocity

    def counted(flow: WanFlow, latents: torch.Tensor, step: int) -> torch.Tensor:
        transformer = flow._pipeline.transformer
        is_adapted = not transformer.blocks[0].attn1.to_q.disable_adapters
        kind = latents.shape, len(flow._texts), is_adapted, torch.is_grad_enabled()
        if kind not in _FLOPS_BY_KIND:
            with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
                if (result := velocity(flow, latents, step)).requires_grad:
                    (0 * result.sum()).backward()  # which adds nothing to the gradients
            _FLOPS_BY_KIND[kind] = counter.get_total_flops()
        flops.append(_FLOPS_BY_KIND[kind])
        return velocity(flow, latents, step)

    with patch.object(WanFlow, "velocity", counted):
        yield
