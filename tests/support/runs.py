"""A small training set-up, with a judge that likes red."""

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file

from tests.support.data import reply, write_tasks
from tests.support.server import completion

RECIPE = """
[model]
path = "{model}"

[data]
train = "train"
dev = "dev"
test = "test"

[judge]
model = "vlm"
base_url = "{url}"
retries = 0

[lora]
rank = 4
alpha = 12

[rollout]
tasks_per_step = 2
group_size = 4
batch_size = 2

[train]
rounds = 1
steps_per_round = 2
learning_rate = 1e-2

[wandb]
mode = "disabled"
"""


def write_setup(folder, model, url):
    for split in ("train", "dev", "test"):
        write_tasks(folder / split, split, ["L1", "L2"])
    (folder / "recipe.toml").write_text(RECIPE.format(model=model, url=url))
    return folder / "recipe.toml"


def arbitrary(request):
    """Verdicts that depend on the pixels alone, and differ within nearly every group."""
    bits = sum(map(sum, request.jpegs))
    misses = {id_: "no" for n, id_ in enumerate(("q02", "q03", "q05", "q06")) if bits >> n & 1}
    return completion(reply(**misses))


def requests_to(server):
    return Counter((request.task, *request.jpegs) for request in server.requests)


@dataclass
class Run:
    path: Path

    @property
    def rows(self):
        return [json.loads(line) for line in (self.path / "metrics.jsonl").read_text().splitlines()]

    @property
    def steps(self):
        return [row for row in self.rows if "train/updates" in row]

    @property
    def evaluations(self):
        return [row for row in self.rows if "dev/judged" in row]

    @property
    def untimed_rows(self):
        spent = ("time/", "cost/")
        return [{k: v for k, v in row.items() if not k.startswith(spent)} for row in self.rows]

    def checkpoint(self, round_=1):
        return self.path / "checkpoints" / f"round-{round_:04}"

    def adapter(self, round_=1, expert=""):
        return load_file(self.checkpoint(round_) / expert / "pytorch_lora_weights.safetensors")


def assert_same_training(first, second, round_):
    torch.testing.assert_close(first.adapter(round_), second.adapter(round_), atol=0, rtol=0)
    assert first.untimed_rows == second.untimed_rows
