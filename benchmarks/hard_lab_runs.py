"""Short cuts to a run's test scores in the hard lab, since a comparison needs many runs.

The plans, rollouts, rewards, updates and a teacher's evaluation are the toolkit's own. But no
rollout is written to disk, dev is not evaluated, and the test videos are sampled in batches.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from diffusers import AutoencoderKLWan, WanTransformer3DModel
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from transformers import UMT5EncoderModel

from labinstruct.data.task import Level, Task
from labinstruct.distributed.torch_world import TorchWorld
from labinstruct.reward.scoring import score
from labinstruct.seeds import derive_seed
from labinstruct.sim.demo import evaluate_teacher, prepare_demo, student_keys
from labinstruct.sim.judge import NoisyJudge, SimJudge
from labinstruct.sim.labs import HARD
from labinstruct.train.branching import Branching
from labinstruct.train.curriculum import Curriculum
from labinstruct.train.monitor.collapse import thumbnails
from labinstruct.train.objectives.sampling import denoise, sample_noise, seeded
from labinstruct.train.plan import Plan
from labinstruct.train.policy import Policy
from labinstruct.train.recipe_file import load_recipe
from labinstruct.train.references import References
from labinstruct.train.rollout import Rollouts
from labinstruct.train.update import Updater, group_advantages
from labinstruct.video.clip import Clip
from labinstruct.video.sampling import sample

Changes = dict[str, Any]
Point = dict[str, Any]
"""A model's `adapter`, the `cost` of all that made it, and its scores by the way of evaluating."""
WORLD = TorchWorld(torch.device("cpu"))
ONE_SHOT, STEPWISE = "one shot", "stepwise"


class RolloutsInMemory(Rollouts):
    def _save_and_judge(self, slot: int, member: int, clip: Any) -> None:
        self._thumbnails[slot, member] = thumbnails(clip)
        self._verdicts[slot, member] = verdicts = Future()
        verdicts.set_result(NoisyJudge().answer(self.tasks[slot], sample(clip)))


class Lab:
    def __init__(self, folder: Path, seed: int) -> None:
        self._folder, self._keys = folder, prepare_demo(folder, seed, {}, HARD)

    def curve(
        self, name: str, changes: Changes, ways: dict[int, Sequence[str]], spent: Any = ()
    ) -> list[Point]:
        """Train with these changes to hard.toml. `ways` has the steps after which to evaluate."""
        recipe = load_recipe(HARD.recipe, self._keys | changes)
        plan = Plan.of(recipe, self._folder / name)
        policy, curriculum = Policy.load(plan, WORLD), Curriculum(plan)
        updater = Updater(policy.lora, policy.objective, recipe.train, WORLD)
        branching, cost, points = Branching(plan, policy, WORLD, None), Counter(spent), []
        for step in range(max(ways) + 1):
            with counting(cost):
                if step and recipe.is_supervised:
                    clips = References(plan, policy, WORLD, step, curriculum.draw(step))
                    updater.update(step, clips, clips.encode())
                elif step:
                    tasks, _ = branching.branch(step, curriculum.draw(step))
                    rollouts = RolloutsInMemory(plan, policy, WORLD, step, tasks, None, round=1)
                    rollouts.sample()
                    rewards = [group.totals for group in rollouts.rewards()]
                    updater.update(step, rollouts, [group_advantages(each) for each in rewards])
                    cost["verdicts"] += sum(map(len, rewards))
            if step in ways:
                (adapter := plan.folder.path / f"step-{step}").mkdir(parents=True, exist_ok=True)
                policy.lora.save(adapter)
                scores = test_scores(plan, policy, ways[step])
                points.append({"adapter": str(adapter), "cost": dict(cost)} | scores)
        return points

    def student(
        self, name: str, teacher: Point, changes: Changes, tasks: int | None, steps: Sequence[int]
    ) -> list[Point]:
        """Its cost includes the teacher's training, and its videos and verdicts on `tasks`."""
        adapter, videos = Path(teacher["adapter"]), self._folder / name / "teacher"
        changes, cost = student_keys(adapter, videos) | changes, Counter(teacher["cost"])
        if videos.exists():
            raise SystemExit(f"Remove {videos.parent}, since its videos would cost nothing now.")
        with counting(cost):
            evaluate_teacher(load_recipe(HARD.recipe, self._keys | changes), adapter, videos, tasks)
        cost["verdicts"] += len([*videos.glob("verdicts/*.json")])
        return self.curve(name, changes, dict.fromkeys(steps, (ONE_SHOT,)), cost)


def test_scores(plan: Plan, policy: Policy, ways: Sequence[str]) -> dict[str, dict[str, float]]:
    """Level 1 has one segment, so both ways share its videos."""
    short, long = ([t for t in plan.held_out["test"] if t.level is level] for level in Level)
    with counting(of_level_1 := Counter[str]()):
        level_1, scores = _overalls(plan, policy, short, ONE_SHOT), {}
    for way in ways:
        with counting(cost := Counter(of_level_1)):
            level_2 = _overalls(plan, policy, long, way)
        scores[way] = {"pooled": fmean(level_1 + level_2), "L2": fmean(level_2), **cost}
    return scores


def _overalls(plan: Plan, policy: Policy, tasks: Sequence[Task], way: str) -> list[float]:
    params, texts = plan.evaluation_params(tasks[0]), [[task.instruction for task in tasks]]
    if way == STEPWISE:
        params = params.model_copy(update={"frames": HARD.frames[Level.L1]})
        texts = [*zip(*(task.instruction.split(" then ") for task in tasks), strict=True)]
    videos = np.stack([task.photo() for task in tasks])[:, None]
    for number, instructions in enumerate(texts):
        flow = _flow_of_all(policy, tasks[0], params, instructions, videos[:, -1])
        seeds = [derive_seed(plan.recipe.eval.seed, task.id, number) for task in tasks]
        clips = flow.decode(denoise(flow, sample_noise(flow, seeded(seeds))))
        pixels = np.stack([clip.pixels for clip in clips])
        videos = np.concatenate([videos, pixels[:, 1:]], axis=1) if number else pixels
    frames = (sample(Clip(video, params.fps)) for video in videos)
    return [100 * score(each).overall for each in map(SimJudge().answer, tasks, frames)]


@torch.no_grad()
def _flow_of_all(
    policy: Policy, first: Task, params: Any, instructions: Sequence[str], photos: np.ndarray
) -> Any:
    """A flow is conditioned on one task, but its tensors can hold a batch of them."""
    family = policy.family
    flow = family.flow(first, params, family.encode(first, params))
    flow._texts = family.pipeline.encode_prompt(
        list(instructions), params.negative_prompt, max_sequence_length=params.text_tokens
    )
    videos = torch.zeros(len(photos), 3, params.frames, params.height, params.width)
    videos[:, :, 0] = torch.from_numpy(photos).permute(0, 3, 1, 2) / 127.5 - 1
    mask = flow._photo_latents[:, :4].expand(len(photos), -1, -1, -1, -1)
    flow._photo_latents = torch.cat([mask, family.encode_video(flow, videos)], dim=1)
    return flow


_FLOPS_BY_KIND: dict[Any, int] = {}


@contextmanager
def counting(cost: Counter[str]) -> Iterator[None]:
    """Add the FLOPs of each network's passes, with their backward passes, to `cost`.

    Counting every operation is slow, so each kind of pass is counted when it first occurs.
    """

    def counted(part: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(network: Any, *args: Any, **kwargs: Any) -> Any:
            shapes = [each.shape for each in (*args, *kwargs.values()) if torch.is_tensor(each)]
            kind = method, *shapes, torch.is_grad_enabled()
            if kind not in _FLOPS_BY_KIND:
                with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
                    result = method(network, *args, **kwargs)[0]
                    if getattr(result, "requires_grad", False):
                        (0 * result.sum()).backward()  # which adds nothing to the gradients
                _FLOPS_BY_KIND[kind] = counter.get_total_flops()
            cost[part] += _FLOPS_BY_KIND[kind]
            return method(network, *args, **kwargs)

        return call

    with ExitStack() as stack:
        for part, network, name in (
            ("transformer", WanTransformer3DModel, "forward"),
            ("encoders and decoder", AutoencoderKLWan, "encode"),
            ("encoders and decoder", AutoencoderKLWan, "decode"),
            ("encoders and decoder", UMT5EncoderModel, "forward"),
        ):
            stack.enter_context(patch.object(network, name, counted(part, getattr(network, name))))
        yield
