"""Wan 2.2 5B in bfloat16, at its real size on a GPU. Shrunk, the same tests run anywhere."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler

from benchmarks.gpu_rollouts import SPEED_KEYS, compare, compare_speed_keys
from labinstruct import load_tasks
from labinstruct.models.families.wan import Wan
from labinstruct.models.registry import Model
from labinstruct.models.settings import GenerationSettings, LoadingSettings
from tests.support.sampling import flow_of, load, without_noise
from tests.support.wan_5b import REAL, SHRUNK, parts, save_wan_5b

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
needs_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")


@dataclass(frozen=True)
class Saved:
    folder: Path
    video: dict[str, int | str]
    is_real: bool

    @property
    def benchmark_keys(self):
        tables = ("rollout", "eval", "final_eval")
        small = {f"{table}.{key}": n for table in tables for key, n in self.video.items()}
        return {} if self.is_real else small


@pytest.fixture(scope="module", params=[pytest.param("real", marks=needs_gpu), "shrunk"])
def wan(request, tmp_path_factory):
    folder, real = tmp_path_factory.mktemp("wan"), request.param == "real"
    save_wan_5b(folder, REAL if real else SHRUNK, DEVICE)
    height, width, frames = (256, 448, 97) if real else (32, 64, 5)
    video = {"height": height, "width": width, "frames": frames, "steps": 4}
    return Saved(folder, video | {"negative_prompt": "blurry"}, real)


def open_with_a_task(wan, data, loading):
    model, task = Model.find(str(wan.folder)), load_tasks(data)[0]
    params = model.params(task, model.complete(GenerationSettings(**wan.video)))
    return load(model, "bfloat16", loading, DEVICE), task, params


def test_the_real_size_is_that_of_the_release():
    with torch.device("meta"):
        sizes = {name: sum(w.numel() for w in part.parameters()) for name, part in parts(REAL)}
    assert sizes["transformer"] == pytest.approx(5.0e9, rel=0.01)


@pytest.mark.thorough
def test_a_step_starts_at_ratio_one_and_trains_a_float32_adapter(wan, train, run):
    videos = [
        f"--{t}.{key}={value}" for t in ("rollout", "eval") for key, value in wan.video.items()
    ]
    saving = "--model.dtype bfloat16 --model.gradient-checkpointing true --model.offload encoders"
    gently = "--train.learning-rate 1e-4 --eval.limit 1 --data.level L1 --rollout.tasks-per-step 1"
    result = train("--model.path", wan.folder, *videos, *saving.split(), *gently.split())
    assert result.status == 0, result.err
    assert all(row["train/fresh_ratio_error"] < 1e-5 for row in run.steps)
    assert all(row["train/fresh_velocity_error"] < 0.02 for row in run.steps)
    assert run.steps[-1]["train/kl"] > 0
    assert {weight.dtype for weight in run.adapter().values()} == {torch.float32}


def test_without_noise_the_sampler_follows_the_stock_pipeline(wan, data):
    """In bfloat16 the two round apart, so the yardstick is a video from other noise."""
    loaded, task, params = open_with_a_task(wan, data, LoadingSettings())
    loaded.pipeline.scheduler = FlowMatchEulerDiscreteScheduler()
    family = Wan(loaded.pipeline)
    stock = family.generate(task, params, seed=6).pixels.astype(int)
    flow = flow_of(family, task, params)
    same, other = (np.abs(c.pixels - stock).mean() for c in flow.decode(without_noise(flow, 6, 7)))
    assert same < other / 4


def test_the_benchmark_prints_each_phase_beside_its_rehearsal(wan, tmp_path, capsys):
    """It runs here so that the weights are saved once. Its figures are printed, not judged."""
    table = compare(wan.folder, tmp_path, DEVICE, wan.benchmark_keys)
    phases = [line.split()[0] for line in table.splitlines()[1:5]]
    assert phases == ["rollouts", "decoding", "update", "evaluation"]
    if wan.is_real:
        with capsys.disabled():
            print(f"\n{torch.cuda.get_device_name()}\n{table}")


@pytest.mark.thorough
def test_the_benchmark_times_each_speed_key_against_stock(wan, tmp_path, capsys, monkeypatch):
    if not wan.is_real:  # compiling takes minutes on a CPU, and test_speed.py covers it
        monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    table = compare_speed_keys(wan.folder, tmp_path, DEVICE, wan.benchmark_keys, SPEED_KEYS)
    if wan.is_real:
        with capsys.disabled():
            print(f"\n{torch.cuda.get_device_name()}\n{table}")
    rows = {line[:15].strip(): line[15:].split() for line in table.splitlines()[1:-1]}
    assert list(rows) == ["stock", *SPEED_KEYS]
    assert (rows["stock"][1], rows["stock"][3]) == ("1.00", "1.00")
    refused = [name for name, cells in rows.items() if cells[0] == "refused:"]
    assert refused == ([] if DEVICE.type == "cuda" else ["cudnn"])


@needs_gpu
def test_idle_encoders_and_the_vae_are_off_the_gpu(wan, data):
    family, task, params = open_with_a_task(wan, data, LoadingSettings(offload="encoders"))
    flow = flow_of(family, task, params)
    flow.decode(without_noise(flow, 0))
    places = {
        name: {weight.device.type for weight in getattr(family.pipeline, name).parameters()}
        for name in ("transformer", "text_encoder", "vae")
    }
    assert places == {"transformer": {"cuda"}, "text_encoder": {"cpu"}, "vae": {"cpu"}}
