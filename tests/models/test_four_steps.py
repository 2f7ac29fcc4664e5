"""Step-distillation LoRAs for Wan: every tensor is applied, and Euler takes their timesteps."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from diffusers import UniPCMultistepScheduler, WanImageToVideoPipeline, WanTransformer3DModel
from huggingface_hub import constants
from safetensors.torch import save, save_file

from labinstruct import InputError, load_tasks
from labinstruct.models.frozen_lora import FrozenLora
from labinstruct.models.pipeline_generator import PipelineGenerator
from labinstruct.models.registry import Model
from labinstruct.models.settings import GenerationSettings, LoadingSettings
from labinstruct.seeds import derive_seed
from labinstruct.train.recipe_file import load_recipe
from labinstruct.video.clip import Clip
from tests.support.data import edit_json
from tests.support.hub import serve_hub
from tests.support.pipelines import transformer
from tests.support.wan_loras import SEKO_V1, seko_v1, seko_v1_repository, v1022

pytestmark = pytest.mark.thorough

WITH_IMAGE_ATTENTION = {"image_dim": 8, "added_kv_proj_dim": 64}
TIMESTEPS = [1000, 937.5, 833.33, 625]


def video(folder, task, lora=None, **loading):
    model = Model.find(str(folder))
    settings = model.complete(GenerationSettings())
    generator = PipelineGenerator.open(model, settings, lora, LoadingSettings(**loading))
    return generator.generate(task, 7).pixels.astype(int)


def with_changes_added(source, changes_by_expert, folder):
    pipeline = WanImageToVideoPipeline.from_pretrained(source)
    for expert, changes in changes_by_expert.items():
        for name, weight in getattr(pipeline, expert).named_parameters():
            weight.data = weight.data + changes.get(name, 0)
    pipeline.save_pretrained(folder)
    shutil.copy(source / "generation.toml", folder)
    return folder


def write_1022_pair(folder):
    """As published, the low-noise file also has the tensors of Wan 2.1's image attention."""
    high, low = v1022(transformer(), 0), v1022(transformer(**WITH_IMAGE_ATTENTION), 1)
    folder.mkdir()
    for noise, (tensors, _) in {"high": high, "low": low}.items():
        save_file(tensors, folder / f"wan2.2_i2v_A14b_{noise}_noise_lora_4step_1022.safetensors")
    return {"transformer": high[1], "transformer_2": low[1]}


@pytest.mark.parametrize("flag", ["lora", "frozen_lora"])
@pytest.mark.parametrize("variant", ["a14b", "2.1"])
def test_the_video_is_that_of_a_model_with_every_tensor_added(
    tiny_wan, data, tmp_path, flag, variant, caplog
):
    folder, task, base = tmp_path / "lora", load_tasks(data)[0], tiny_wan(variant)
    if variant == "a14b":
        changes = write_1022_pair(folder)
    else:
        tensors, own = v1022(transformer(**WITH_IMAGE_ATTENTION), 0)
        changes = {"transformer": own}
        save_file(tensors, folder := tmp_path / "four_steps.safetensors")
    with caplog.at_level("INFO", "labinstruct"):
        found = video(base, task, **{flag: folder if flag == "lora" else str(folder)})
    expected = video(with_changes_added(base, changes, tmp_path / "added"), task)
    assert np.abs(found - expected).mean() < 0.01 < 1 < np.abs(found - video(base, task)).mean()
    assert ("k_img" in caplog.text) == (variant == "a14b")


@pytest.mark.parametrize(
    ("key", "shape"),
    [("vace_blocks.0.proj.diff", [4]), ("blocks.9.norm3.diff", [64]), ("head.head.diff_b", [3])],
)
def test_a_tensor_that_cannot_be_applied_is_refused_by_name(tiny_wan, data, tmp_path, key, shape):
    tensors = seko_v1(transformer(), 0)[0] | {f"diffusion_model.{key}": torch.ones(shape)}
    save_file(tensors, file := tmp_path / "lora.safetensors")
    with pytest.raises(InputError, match=rf"{re.escape(key)}|proj_out\.bias"):
        video(tiny_wan(), load_tasks(data)[0], frozen_lora=str(file))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    files = seko_v1_repository(transformer())
    with serve_hub({"a" * 40: files}, "lightx2v/Wan2.2-Lightning") as url:
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        yield files


def test_a_pair_on_the_hub_is_named_by_its_folder_or_by_a_pattern(hub, tmp_path, monkeypatch):
    repository = "hf://lightx2v/Wan2.2-Lightning"
    hub |= {
        f"x_{n}_noise_{v}.safetensors": save(seko_v1(transformer(), seed)[0])
        for seed, n in enumerate(("high", "low"))
        for v in (1, 2)
    }
    by_folder = FrozenLora.find(f"{repository}/{SEKO_V1}")
    assert len(list((tmp_path / "hub").rglob("*.safetensors"))) == 2
    assert (
        FrozenLora.find(f"{repository}/x_*_noise_1.safetensors").fingerprint
        == by_folder.fingerprint
    )
    for wrong in (f"{repository}/x_*", f"{repository}/nothing", "hf://lab/none/x", "hf://"):
        with pytest.raises(InputError):
            FrozenLora.find(wrong)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert FrozenLora.find(f"{repository}/{SEKO_V1}") == by_folder


@pytest.mark.parametrize("pair", ["Seko-V1", "1022"])
def test_the_shipped_recipe_samples_alike_in_rollouts_in_evaluation_and_on_the_card(
    cli, hub, tiny_wan, recipe, server, run, tmp_path, monkeypatch, pair
):
    model = shutil.copytree(tiny_wan("a14b"), tmp_path / "model")
    unipc = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    unipc.save_pretrained(model / "scheduler")
    edit_json(
        model / "model_index.json",
        lambda i: i.update(scheduler=["diffusers", type(unipc).__name__]),
    )
    flags = ["--model.path", model, "--judge.base-url", server.url, "--eval.limit", 1]
    flags += [f"--data.{split}={split}" for split in ("train", "dev", "test")]
    flags += [
        f"--{table}.{side}=32" for table in ("rollout", "eval") for side in ("height", "width")
    ]
    flags += ["--rollout.tasks-per-step", 2, "--rollout.group-size", 2, "--final-eval.limit", 1]
    flags += ["--train.rounds", 1, "--train.steps-per-round", 1, "--wandb.mode", "disabled"]
    if pair == "1022":
        write_1022_pair(tmp_path / "pair")
        flags += ["--model.frozen-lora", "pair"]
    seen, forward = set(), WanTransformer3DModel.forward

    def recording(self, *arguments, timestep, **others):
        seen.add(round(timestep.max().item(), 2))
        return forward(self, *arguments, timestep=timestep, **others)

    monkeypatch.setattr(WanTransformer3DModel, "forward", recording)
    monkeypatch.chdir(tmp_path)
    result = cli("train", "wan2.2-i2v-a14b-4step", "--out", run.path, *flags)
    assert result.status == 0, result.err
    assert cli("export", run.path, "--out", "export").status == 0

    assert len(list(tmp_path.glob("export/comfyui/*-frozen-*-noise.safetensors"))) == 2

    monkeypatch.chdir("export")
    names, stored = {}, load_recipe(run.path / "recipe.toml", {})
    exec(
        re.search(r"```python\n(.*?)```", (tmp_path / "export/README.md").read_text(), re.S)[1],
        names,
    )
    [evaluated] = run.path.glob("eval/round-0001/final/videos/*/video.mp4")
    [task] = [task for task in load_tasks(tmp_path / "test") if task.id == evaluated.parent.name]
    params = Model.find(str(model)).params(task, stored.final_eval)
    seed = derive_seed(0, "evaluation", task.id)
    frames = names["generate"](params.fit(task.photo()), task.instruction, params.frames, seed)
    assert Clip.of(frames, params.fps).to_mp4() == evaluated.read_bytes()
    assert sorted(seen, reverse=True) == TIMESTEPS


def test_a_family_without_that_solver_refuses_it(tiny):
    with pytest.raises(InputError, match="--solver is 'euler'"):
        tiny.model("ltx").complete(GenerationSettings(solver="euler"))


def test_videos_that_were_begun_without_the_differences_go_on_without_them(
    cli, tiny_wan, data, tmp_path
):
    def generate(out, level, file):
        places = ["--data", data, "--out", tmp_path / out, "--level", level]
        assert cli("generate", "--model", tiny_wan(), "--frozen-lora", file, *places).status == 0
        return min((tmp_path / out).glob(f"*_{level}/video.mp4"))

    pairs = seko_v1(transformer(), 0)[0]
    save_file(pairs, plain := tmp_path / "plain.safetensors")
    norm = {"diffusion_model.blocks.0.norm3.diff": torch.ones(64)}
    save_file(pairs | norm, whole := tmp_path / "whole.safetensors")
    record = generate("begun", "L1", whole).with_name("meta.json")
    assert json.loads(record.read_bytes())["renames_loras"]
    edit_json(record, lambda meta: (meta.pop("renames_loras"), meta.update(format=1, defaults=2)))
    resumed = generate("begun", "L2", whole).read_bytes()
    assert generate("new", "L2", whole).read_bytes() != resumed
    assert generate("plain", "L2", plain).read_bytes() == resumed
