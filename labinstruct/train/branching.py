"""Training by steps: a group shares a prefix of segments, and branches at the next one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from random import Random

from PIL import Image

from labinstruct.data.task import Task
from labinstruct.distributed.torch_world import TorchWorld
from labinstruct.distributed.world import Job
from labinstruct.eval.stepwise import planned_segments
from labinstruct.files import staged
from labinstruct.models.base import GenerationFailed
from labinstruct.reward.evaluator import Evaluator
from labinstruct.reward.verdicts import Failure
from labinstruct.seeds import derive_seed
from labinstruct.train.batch import Batch
from labinstruct.train.config import Recipe
from labinstruct.train.objectives.sampling import denoise, sample_noise, seeded
from labinstruct.train.plan import Plan
from labinstruct.train.policy import Policy


def prefix_length(recipe: Recipe, task: Task, step: int, slot: int) -> int:
    """Return the number of segments before the one at which a group branches."""
    segments = recipe.rollout.segments_of(task)
    return Random(derive_seed(recipe.seed, "branch", step, slot)).randrange(segments)


@dataclass
class Branching:
    """All ranks make the same calls. Without rollout.stepwise, every task stays whole."""

    plan: Plan
    policy: Policy
    world: TorchWorld
    evaluator: Evaluator
    _segments: dict[str, list[Task] | Failure] = field(default_factory=dict)

    def make_plans(self, tasks: Sequence[Task]) -> dict[str, str]:
        """Plan the tasks that need it. Return the reason for each task that has no plan."""
        plan, new = self.plan, [task for task in tasks if task.id not in self._segments]
        if plan.planner and plan.recipe.rollout.stepwise:
            self._segments |= planned_segments(
                new, plan.model, plan.recipe.rollout, plan.planner, self.evaluator, self.world
            )
        return {id_: s.reason for id_, s in self._segments.items() if isinstance(s, Failure)}

    def branch(self, step: int, tasks: Sequence[Task]) -> tuple[list[Task], dict[int, str]]:
        """Return what each group samples, and the reason for each slot that cannot be sampled."""
        unplanned = self.make_plans(tasks)
        lost = {slot: unplanned[t.id] for slot, t in enumerate(tasks) if t.id in unplanned}
        chains = [self._up_to_branch(task, step, slot) for slot, task in enumerate(tasks)]
        reached = [chain[0] for chain in chains]
        for depth in range(1, max(map(len, chains))):
            prefixes = Prefixes(self.plan, self.policy, self.world, step, reached, lost=lost)
            following = {n: c[depth] for n, c in enumerate(chains) if len(c) > depth}
            for slot, outcome in prefixes.advance(following).items():
                if isinstance(outcome, str):
                    lost[slot] = outcome
                else:
                    reached[slot] = outcome
        return reached, lost

    def _up_to_branch(self, task: Task, step: int, slot: int) -> list[Task]:
        if not isinstance(segments := self._segments.get(task.id), list):
            return [task]
        count = prefix_length(self.plan.recipe, task, step, slot) + 1
        return [replace(segment, level=task.level) for segment in segments[:count]]


@dataclass
class Prefixes(Batch):
    """One segment of each prefix. It is sampled once, and no judge sees it."""

    def advance(self, following: Mapping[int, Task]) -> dict[int, Task | str]:
        """Return each following segment with its first frame, or the reason why it has none."""
        self.world.barrier()  # the previous step's files are pruned
        outcomes: list[tuple[int, Task | str]] = []
        jobs = []
        for slot in self.world.assign([*following]):
            if refusal := self.refusal(slot):
                outcomes.append((slot, str(refusal)))
            else:
                jobs.append(Job((slot,), self._cost(slot), None, slot))
        for slot, is_padding in self.world.distribute(jobs):
            flow = self.flow(slot)
            seed = derive_seed(self.plan.recipe.seed, "prefix", self.step, slot, following[slot].id)
            latents = denoise(flow, sample_noise(flow, seeded([seed])))
            if is_padding:
                continue
            self._require_finite(slot, latents)
            if isinstance(clip := flow.decode(latents)[0], GenerationFailed):
                outcomes.append((slot, str(clip)))
                continue
            photo = self.plan.folder.segments / f"{seed}.png"  # a PNG loses nothing
            with staged(photo) as stage:
                Image.fromarray(clip.pixels[-1]).save(stage, "PNG")
            outcomes.append((slot, replace(following[slot], first_frame=photo)))
        return dict(self.world.gather(outcomes))
