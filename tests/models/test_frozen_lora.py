"""A frozen LoRA under the trained adapter makes another base model."""

import json
import re

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from labinstruct import load_tasks
from labinstruct.models.adapter_files import WEIGHTS
from labinstruct.models.lora import Lora
from labinstruct.models.pipeline_generator import PipelineGenerator
from labinstruct.models.settings import LoadingSettings
from labinstruct.seeds import derive_seed
from labinstruct.video.clip import Clip
from tests.support.families import MODELS
from tests.support.sampling import flow_of, without_noise


def save_random_lora(tiny, name, folder):
    family, _, _ = tiny.load(name)
    lora = Lora(family, rank=2, alpha=6, seed=0)
    for weight in lora.weights.values():
        weight.data += 0.05 * torch.randn_like(weight)
    lora.save(folder)
    return folder


def mean_distance(first, second):
    return np.abs(first.pixels.astype(int) - second.pixels).mean()


@pytest.mark.thorough
@pytest.mark.parametrize("name", MODELS)
def test_merged_it_acts_as_an_adapter_would_and_stays_when_ours_is_disabled(tiny, name, tmp_path):
    frozen, model = save_random_lora(tiny, name, tmp_path), tiny.model(name)
    family, task, params = tiny.load(name, loading=LoadingSettings(frozen_lora=str(frozen)))
    lora = Lora(family, rank=4, alpha=4, seed=0)
    for weight in lora.weights.values():
        weight.data += 1
    with lora.disabled():
        flow = flow_of(family, task, params)
        [rollout] = flow.decode(without_noise(flow, 7))
    adapted, plain = (
        PipelineGenerator.open(model, model.defaults, each).generate(task, 7)
        for each in (frozen, None)
    )
    assert mean_distance(rollout, adapted) < 0.01 < mean_distance(rollout, plain)
    assert tiny.model(name).revision == model.revision  # the files are untouched


def test_a_file_with_the_vendors_names_and_changes_of_biases_is_merged(tiny, tmp_path):
    def layer(loading):
        return tiny.load("5b", loading=loading)[0].pipeline.transformer.blocks[0].attn1.to_q

    plain = layer(LoadingSettings())
    width = len(plain.weight)
    down, up, bias = torch.randn(2, width), torch.randn(width, 2), torch.randn(width)
    parts = {"lora_down.weight": down, "lora_up.weight": up, "diff_b": bias}
    file = tmp_path / "four_steps.safetensors"
    save_file({f"diffusion_model.blocks.0.self_attn.q.{k}": v for k, v in parts.items()}, file)
    merged = layer(LoadingSettings(frozen_lora=str(file)))
    torch.testing.assert_close(merged.weight, plain.weight + up @ down)
    torch.testing.assert_close(merged.bias, plain.bias + bias)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["a14b", "cosmos"])
def test_it_is_named_exported_and_required_by_the_adapter(
    tiny, name, cli, train, run, recipe, tmp_path, monkeypatch
):
    frozen, export = save_random_lora(tiny, name, tmp_path / "four-steps"), tmp_path / "export"
    plain = [*tiny.flags(name), "--train.steps-per-round", 1, "--eval.limit", 1]
    result = train(*plain, "--model.frozen-lora", frozen)
    assert (result.status, "frozen LoRA four-steps" in result.err) == (0, True)
    assert "model.frozen_lora changed" in train(*plain).err
    assert "means nothing" in train(*plain, "--lora.init", run.checkpoint(), out=export).err

    assert cli("export", run.path, "--out", export).status == 0
    card = (export / "README.md").read_text()
    assert "frozen LoRA" in card.partition("##")[0]
    generate = ["generate", "--model", tiny.folder(name), "--lora", export]
    generate += ["--data", recipe.parent / "test", "--out", tmp_path / "videos"]
    assert f"--frozen-lora to {export / 'frozen_lora'}" in cli(*generate).err
    assert cli(*generate, "--frozen-lora", export / "frozen_lora").status == 0
    [evaluated] = run.path.glob("eval/round-0001/test/videos/*/video.mp4")
    again = tmp_path / "videos" / evaluated.parent.name / "video.mp4"
    metas = [json.loads(v.with_name("meta.json").read_text()) for v in (evaluated, again)]
    assert metas[0]["frozen_lora"] == metas[1]["frozen_lora"]
    assert again.read_bytes() == evaluated.read_bytes()

    monkeypatch.chdir(export)
    names, model = {}, tiny.model(name)
    exec(re.search(r"```python\n(.*?)```", card, re.S)[1], names)
    [task] = [t for t in load_tasks(recipe.parent / "test") if t.id == evaluated.parent.name]
    params, seed = model.params(task, model.defaults), derive_seed(0, "evaluation", task.id)
    frames = names["generate"](params.fit(task.photo()), task.instruction, params.frames, seed)
    loading = LoadingSettings(frozen_lora=str(frozen))
    ours = PipelineGenerator.open(model, model.defaults, export, loading).generate(task, seed)
    assert mean_distance(Clip.of(frames, params.fps), ours) < 0.01


def test_a_missing_one_is_a_note_in_a_dry_run_and_an_error_in_a_run(train, run, tmp_path):
    flags = ["--model.frozen-lora", tmp_path / WEIGHTS]
    assert "is missing, and the run will need it" in train(*flags, "--dry-run").out
    assert "no such file or folder" in train(*flags).err
    assert not run.path.exists()
