"""Flow-Factory against `labinstruct serve`, beside our trainer, on equal numbers of verdicts.

python benchmarks/peer_trainer.py DEMO OUT PYTHON

PYTHON is the interpreter of an environment with Flow-Factory (commit a0b2bc5). Each trainer gets
the same trials on the first seed. Dev chooses one, which is then repeated with the other seeds.
"""

import io
import json
import os
import re
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from itertools import product, takewhile
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil
import tomli_w
import yaml

from labinstruct import write_prompt_table
from labinstruct.cli import main as run_command
from labinstruct.data.task import Level
from labinstruct.sim import world
from labinstruct.sim.labs import EASY

TRIALS = list(product(("grpo", "nft"), (3e-3, 1e-2)))
SEEDS = (0, 1, 2)
STEPS, TASKS_PER_STEP, GROUP_SIZE, UPDATES_PER_STEP = 10, 8, 8, 2
RANK, WINDOW_SIZE, NOISE_LEVEL, CLIP, GRPO_KL, NFT_BETA = 8, 2, 0.7, 1e-3, 0.1, 0.3
LEVEL = Level.L1  # a run of Flow-Factory has one number of frames
METERED = Path(__file__).with_name("metered.py")
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}


@dataclass(frozen=True)
class Trial:
    objective: str
    learning_rate: float
    seed: int = SEEDS[0]
    steps: int = STEPS

    def __str__(self) -> str:
        return f"{self.objective}-{self.learning_rate}-seed-{self.seed}"


@dataclass(frozen=True)
class Trained:
    adapter: Path
    cost: dict[str, float]


def train_ours(demo: Path, out: Path, trial: Trial) -> Trained:
    is_grpo = trial.objective == "grpo"
    recipe = {
        "seed": trial.seed,
        "model": {"path": str(demo / "base")},
        "data": {split: str(demo / "data" / split) for split in ("train", "dev", "test")}
        | {"level": LEVEL.value},
        "judge": {"model": "sim", "concurrency": 1},
        "lora": {"rank": RANK, "alpha": RANK},
        "rollout": {
            "tasks_per_step": TASKS_PER_STEP,
            "group_size": GROUP_SIZE,
            "batch_size": GROUP_SIZE,
            "window_start": 0,
            "window_size": WINDOW_SIZE if is_grpo else 1,
        }
        | ({"noise_level": NOISE_LEVEL} if is_grpo else {}),
        "train": {
            "objective": trial.objective,
            "rounds": 1,
            "steps_per_round": trial.steps,
            "updates_per_step": UPDATES_PER_STEP,
            "learning_rate": trial.learning_rate,
        },
        trial.objective: {"clip": CLIP, "kl": GRPO_KL} if is_grpo else {"beta": NFT_BETA, "kl": 0},
        "eval": {"limit": 2},  # `eval` scores both trainers afterwards
        "stop": {"ties": False, "weak_rollouts": False},
        "wandb": {"mode": "disabled"},
    }
    out.mkdir(parents=True)
    (out / "recipe.toml").write_text(tomli_w.dumps(recipe))
    arguments = ("labinstruct", "train", out / "recipe.toml", "--out", out / "run")
    with running(out / "train.log", sys.executable, METERED, out / "work.jsonl", *arguments) as job:
        if job.wait():
            sys.exit(f"Our trainer failed. See {out / 'train.log'}.")
    return Trained(out / "run" / "checkpoints" / "round-0001", cost_in(out / "work.jsonl"))


def flow_factory_config(demo: Path, out: Path, trial: Trial, url: str) -> dict[str, Any]:
    of_objective = {
        "grpo": {"clip_range": CLIP, "kl_beta": GRPO_KL, "kl_type": "x-based"},
        "nft": {
            "nft_beta": NFT_BETA,
            "num_train_timesteps": 1,
            "time_sampling_strategy": "discrete_with_init",
        },
    }
    noisy_steps = {"sde_steps": [*range(WINDOW_SIZE)], "num_sde_steps": WINDOW_SIZE}
    schedulers = {
        "grpo": {"dynamics_type": "Flow-SDE", "noise_level": NOISE_LEVEL, **noisy_steps},
        "nft": {"dynamics_type": "ODE"},
    }
    return {
        "mixed_precision": "no",
        "data": {
            "dataset_dir": str(out / "prompts"),
            "cache_dir": str(out / "cache"),
            "dataloader_num_workers": 0,
        },
        "model": {
            "model_type": "wan2_i2v",
            "model_name_or_path": str(demo / "base"),
            "finetune_type": "lora",
            "target_modules": "default",
            "lora_rank": RANK,
            "lora_alpha": RANK,
            "master_weight_dtype": "fp32",
        },
        "train": {
            "trainer_type": trial.objective,
            "seed": trial.seed,
            "resolution": [world.HEIGHT, world.WIDTH],
            "num_frames": EASY.frames[LEVEL],
            "num_inference_steps": EASY.sampling_steps,
            "guidance_scale": EASY.guidance,
            "max_sequence_length": EASY.text_tokens,
            "max_epochs": trial.steps + 1,  # it saves only at the start of an epoch
            "unique_sample_num_per_epoch": TASKS_PER_STEP,
            "group_size": GROUP_SIZE,
            "per_device_batch_size": GROUP_SIZE,
            "gradient_step_per_epoch": UPDATES_PER_STEP,
            "learning_rate": trial.learning_rate,
            "latent_storage_dtype": "fp32",  # its default, fp16, fails on a CPU
            "ema_decay": 0,
            **of_objective[trial.objective],
        },
        "scheduler": schedulers[trial.objective],
        "eval": {"eval_freq": 0},
        "log": {"save_dir": str(out), "run_name": "run", "save_freq": trial.steps},
        "rewards": [
            {
                "name": "labinstruct",
                "reward_model": "flow_factory.rewards.my_reward_remote.RemotePointwiseRewardModel",
                "server_url": url,
                "batch_size": TASKS_PER_STEP * GROUP_SIZE,
                "device": "cpu",
            }
        ],
    }


def train_flow_factory(demo: Path, out: Path, trial: Trial, python: str) -> Trained:
    write_prompt_table(
        demo / "data" / "train", out / "prompts", trainer="flow-factory", level=LEVEL
    )
    adapter, log = out / "run" / "checkpoints" / f"checkpoint-{trial.steps}", out / "train.log"
    with serving(demo / "data" / "train", out) as (url, server):
        (out / "config.yaml").write_text(yaml.dump(flow_factory_config(demo, out, trial, url)))
        arguments = (out / "work.jsonl", "flow_factory.train", out / "config.yaml")
        before = sum(server.cpu_times()[:2])
        with running(log, python, METERED, *arguments, HF_HOME=str(out / "cache")) as job:
            wait_for(re.escape(f"Checkpoint saved successfully to {adapter}"), log, job)
        server_seconds = sum(server.cpu_times()[:2]) - before
    cost = cost_in(out / "work.jsonl")
    return Trained(adapter, cost | {"cpu_seconds": cost["cpu_seconds"] + server_seconds})


@contextmanager
def serving(data: Path, out: Path) -> Iterator[tuple[str, psutil.Process]]:
    flags = ("--data", data, "--judge.model", "sim", "--fps", world.FPS, "--port", 0)
    command, log = (sys.executable, "-m", "labinstruct", "serve", *flags), out / "serve.log"
    with running(log, *command, "--out", out / "served") as server:
        yield wait_for(r"(?m)^http://\S+(?=\n)", log, server), psutil.Process(server.pid)


def wait_for(pattern: str, log: Path, job: subprocess.Popen[bytes]) -> str:
    while not (found := re.search(pattern, log.read_text(errors="replace"))):
        if job.poll() is not None:
            sys.exit(f"A process ended early. See {log}.")
        time.sleep(0.2)
    return found[0]


@contextmanager
def running(log: Path, *command: object, **variables: str) -> Iterator[subprocess.Popen[bytes]]:
    words, environment = [*map(str, command)], os.environ | ENVIRONMENT | variables
    with (
        log.open("w") as file,
        subprocess.Popen(words, stdout=file, stderr=file, env=environment, cwd=log.parent) as job,
    ):
        try:
            yield job
        finally:
            job.terminate()


def cost_in(log: Path) -> dict[str, float]:
    """The work after our trainer's evaluation of round 0, up to the last backward pass."""
    events = [json.loads(line) for line in log.read_text().splitlines()]
    while events[-1]["kind"] != "backward":
        events.pop()
    events = [*takewhile(lambda event: event["kind"] != "evaluation", reversed(events))][::-1]
    videos = Counter[str]()
    for event in events:
        videos[event["kind"]] += event["videos"]
    clocks = {clock: events[-1][clock] - events[0][clock] for clock in ("seconds", "cpu_seconds")}
    return {**videos, **clocks}


def labinstruct(*arguments: object) -> Any:
    with redirect_stdout(io.StringIO()) as printed:
        if status := run_command([*map(str, arguments), "--json"]):
            sys.exit(status)
    return json.loads(printed.getvalue())


def evaluate(demo: Path, split: str, out: Path, adapter: Path | None = None) -> float:
    places = ("--model", demo / "base", "--data", demo / "data" / split, "--out", out)
    lora = ("--lora", adapter) if adapter else ()
    return labinstruct("eval", *places, *lora, "--judge.model", "sim")["pooled"]["overall"]


def difference(first: str, second: str) -> dict[str, str]:
    """The second result's Overall minus the first's, with its 95 % interval."""
    found = labinstruct("compare", first, second)
    return {
        view: "{:+.1f} [{:+.1f}, {:+.1f}]".format(
            found[view]["overall"], *found["intervals"][view]["overall"]
        )
        for view in ("L1", "L2", "pooled")
    }


def show(**fields: object) -> None:
    print(json.dumps(fields), flush=True)


def main(demo: Path, out: Path, python: str) -> None:
    if out.exists():
        sys.exit(f"{out} exists, and a resumed run cannot be timed.")
    trainers = {
        "labinstruct": lambda folder, trial: train_ours(demo, folder, trial),
        "Flow-Factory": lambda folder, trial: train_flow_factory(demo, folder, trial, python),
    }
    runs: dict[tuple[str, Trial], Trained] = {}
    on_dev: dict[str, dict[Trial, float]] = {name: {} for name in trainers}
    # The trainers take turns, so that other work on the machine slows both alike.
    for trial, name in product((Trial(*values) for values in TRIALS), trainers):
        folder = out / name / str(trial)
        runs[name, trial] = run = trainers[name](folder, trial)
        on_dev[name][trial] = evaluate(demo, "dev", folder / "dev", run.adapter)
        show(trainer=name, trial=str(trial), dev=on_dev[name][trial], **run.cost)

    show(base=evaluate(demo, "test", out / "base"))
    repeats: dict[str, dict[Path, Trained]] = {name: {} for name in trainers}
    for seed, name in product(SEEDS, trainers):
        best = max(on_dev[name], key=on_dev[name].__getitem__)
        trial = Trial(best.objective, best.learning_rate, seed)
        folder = out / name / str(trial)
        run = repeats[name][folder / "test"] = runs.get((name, trial)) or trainers[name](
            folder, trial
        )
        test = evaluate(demo, "test", folder / "test", run.adapter)
        show(trainer=name, trial=str(trial), test=test, **run.cost)

    rows = {name: f"{name}={','.join(map(str, tests))}" for name, tests in repeats.items()}
    for name, row in rows.items():
        costs = [run.cost for run in repeats[name].values()]
        means = {key: round(fmean(cost[key] for cost in costs), 1) for key in costs[0]}
        show(trainer=name, gain=difference(str(out / "base"), row), **means)
    show(ours_minus_flow_factory=difference(rows["Flow-Factory"], rows["labinstruct"]))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve(), sys.argv[3])
