"""Cosmos3's real pipeline around a scripted checker: NVIDIA's own needs weights from the Hub."""

import json
import shutil
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from itertools import count

import pytest
import torch
from diffusers.pipelines.cosmos import pipeline_cosmos3_omni
from huggingface_hub import constants, hf_api

from labinstruct import load_tasks
from labinstruct.models.registry import Model
from tests.support import sampling
from tests.support.data import edit_json
from tests.support.families import save_tiny
from tests.support.hub import serve_hub
from tests.support.sampling import (
    flow_of,
    without_noise,
)

pytestmark = pytest.mark.thorough


@pytest.fixture(scope="module")
def unchecked(tmp_path_factory):
    save_tiny(folder := tmp_path_factory.mktemp("cosmos"), "cosmos")
    return folder


@pytest.fixture
def checked(unchecked, tmp_path):
    """A checkpoint that says nothing of the checker gets one."""
    folder = shutil.copytree(unchecked, tmp_path / "checked")
    edit_json(folder / "model_index.json", lambda index: index.pop("enable_safety_checker"))
    return folder


@pytest.fixture
def checker(monkeypatch):
    """Blocks instructions with a brand's name, and the videos whose turn is in `blocks`."""
    turns = count()

    class Checker(torch.nn.Module):
        blocks = ()

        def check_text_safety(self, text):
            return "Genie" not in text

        def check_video_safety(self, frames):
            if next(turns) in self.blocks:
                return None
            blurred = frames.copy()
            blurred[:, :8] = 0
            return blurred

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    package = module_from_spec(ModuleSpec("cosmos_guardrail", None))
    monkeypatch.setitem(sys.modules, "cosmos_guardrail", package)
    monkeypatch.setattr(pipeline_cosmos3_omni, "CosmosSafetyChecker", Checker)
    return Checker


@pytest.fixture
def generate(cli, data, tmp_path):
    places = ["--data", data, "--out", tmp_path / "videos", "--steps", 1]
    return lambda model, *flags: cli("generate", "--model", model, *places, *flags)


def name_a_brand(spec):
    edit_json(spec, lambda spec: spec.update(prompt_for_gen="start the Genie"))


def test_a_blocked_instruction_or_video_is_a_failed_task(
    generate, checked, checker, data, tmp_path
):
    name_a_brand(data / "specs/t1_L1_spec.json")
    checker.blocks = {0}
    result = generate(checked)
    assert result.status == 1
    assert "t1_L1: Cosmos3's safety checker blocked the instruction" in result.err
    assert "t2_L2: Cosmos3's safety checker blocked the video" in result.err
    assert [video.parent.name for video in tmp_path.glob("videos/*/*.mp4")] == ["t3_L2"]
    assert json.loads((tmp_path / "videos/t3_L2/meta.json").read_text())["safety_checker"]


def test_only_the_user_or_the_checkpoint_turns_it_off(
    generate, checked, unchecked, checker, data, tmp_path
):
    name_a_brand(data / "specs/t1_L1_spec.json")
    assert generate(unchecked, "--level", "L1").status == 0
    shutil.rmtree(tmp_path / "videos")
    assert generate(checked, "--level", "L1", "--safety-checker", "false").status == 0
    assert "made with safety_checker" in generate(checked).err


def test_a_missing_checker_is_noticed_before_the_weights_load(generate, checked, monkeypatch):
    monkeypatch.setitem(sys.modules, "cosmos_guardrail", None)
    for weights in checked.glob("*/*.safetensors"):
        weights.unlink()
    result = generate(checked)
    assert (result.status, "pip install cosmos_guardrail" in result.err) == (2, True)


def test_a_rollout_is_blurred_as_the_pipelines_video_is(checked, checker, data):
    model, task = Model.find(str(checked)), load_tasks(data)[0]
    family, params = sampling.load(model), model.params(task, model.defaults)
    flow = flow_of(family, task, params)
    [rollout] = flow.decode(without_noise(flow, 0))
    for clip in (rollout, family.generate(task, params, 0)):
        assert (clip.pixels[:, :8].any(), clip.pixels[:, 8:].any()) == (False, True)


def test_a_blocked_rollout_ranks_last_and_a_blocked_task_is_left_out(
    train, run, recipe, checked, checker
):
    name_a_brand(recipe.parent / "train/specs/train2_L2_spec.json")
    checker.blocks = {4}  # after the preflight's video, and one each of dev and test
    short = ["--train.steps-per-round", 1, "--eval.limit", 1, "--reward.max-failure-share", 0.7]
    assert train("--model.path", checked, *short).status == 0
    [step] = run.steps
    assert [step[f"train/{key}"] for key in ("refusals", "judge_failures", "updates")] == [1, 4, 1]

    files = {file.relative_to(file.parents[1]).as_posix() for file in run.path.rglob("00?.*")}
    passed = {f"train1_L1/00{n}.{suffix}" for n in (0, 2, 3) for suffix in ("mp4", "json")}
    blocked = {"train1_L1/001.failed", *(f"train2_L2/00{n}.failed" for n in range(4))}
    assert files == passed | blocked


def test_the_checkers_gated_weights_are_asked_for_before_any_are_loaded(
    generate, checked, checker, monkeypatch, tmp_path
):
    for file in checked.glob("*/*.safetensors"):
        file.unlink()
    with serve_hub({}) as url:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        result = generate(checked)
    assert result.status == 2
    assert "nvidia/Cosmos-1.0-Guardrail is gated. Accept its terms" in result.err
