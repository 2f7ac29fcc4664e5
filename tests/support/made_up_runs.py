"""The folders of training runs with chosen scores, written without any training."""

import json
import shutil

import numpy as np
from safetensors.numpy import save_file

from labinstruct.data.folder import load_tasks
from labinstruct.eval.evaluation import Evaluation
from labinstruct.reward.terms import Reward
from labinstruct.runs.rewards_file import StoredGroup, write_rewards
from tests.support.data import write_json, write_video
from tests.support.results import NAMES, write_verdicts, zeros

RECIPE = {
    "model": {"path": "base"},
    "data": {"train": "data", "test": "data"},
    "lora": {"rank": 4, "alpha": 4},
    "judge": {"votes": 3},
    "reward": {},
    "rollout": {"tasks_per_step": 2, "group_size": 4},
    "train": {"objective": "grpo", "rounds": 2, "steps_per_round": 1, "learning_rate": 1e-4},
}


def write_best_of(folder, data, samples):
    """An evaluation with these folders of verdicts as its samples, whose two judges agree."""
    evaluation = Evaluation(folder, load_tasks(data), samples=len(samples))
    for each in (evaluation, evaluation.second):
        for (_, verdicts), source in zip(each.by_sample.values(), samples, strict=True):
            shutil.copytree(source, verdicts)
        each.save(each.read())
    return folder


def write_group(run, step, task, rewards, misses=None, video=None):
    """A step's only group. Each video misses the items of `misses`, for a reason of its own."""
    folder = run / f"rollouts/round-0001/step-{step:05}/group-000" / task.id
    for member, missed in enumerate(misses or [()] * len(rewards)):
        results = [
            item.model_dump()
            | {"verdict": "no" if item.qa_id in missed else "yes"}
            | {"rationale": f"Reason {member} on {item.qa_id}."}
            for item in task.checklist
        ]
        saved = {"task_id": task.id, "task_level": task.level, "qa_results": results}
        write_json(folder / f"{member:03}.json", saved)
        if video:
            (folder / f"{member:03}.mp4").hardlink_to(video)
    used = [Reward(reward, {}) for reward in rewards]
    advantages = [reward - np.mean(rewards) for reward in rewards]
    write_rewards(folder.parents[1], [StoredGroup.of(task, used, advantages)])


def write_run(folder, missed, seed=0, gpus=4, rewarded=True, **train):
    """`missed` lists the tasks that score 0, for each round. The last round is the best on dev."""
    recipe = RECIPE | {"seed": seed, "train": RECIPE["train"] | train}
    write_json(folder / "run.json", {"id": folder.name, "recipe": recipe, "inputs": {}})
    tasks, rows = load_tasks(folder.parent / "data"), []
    for round_, numbers in enumerate(missed):
        for split in ("dev", "test"):
            evaluation = Evaluation(folder / f"eval/round-{round_:04}" / split, tasks)
            write_verdicts(evaluation.verdicts, zeros(*numbers))
            for name in NAMES[: 2 * (split == "test")]:
                write_video(evaluation.videos / name / "video.mp4", frames=8, fps=4)
            evaluation.save(evaluation.read())
        if round_:
            (checkpoint := folder / f"checkpoints/round-{round_:04}").mkdir(parents=True)
            weights = {f"transformer.to_q.lora_{x}.weight": np.ones((4, 4), "f") for x in "AB"}
            save_file(weights, checkpoint / "pytorch_lora_weights.safetensors")
            row = {"round": round_, "step": round_, "time/update": 1800, "time/gpus": gpus}
            signal = {"train/reward": 0.1 * round_, "train/rollouts": 8 * round_}
            rows.append(row | (signal if rewarded else {"train/loss": 1 / round_}))
    (folder / "metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return folder
