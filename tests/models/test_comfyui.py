"""An exported adapter has the same effect in ComfyUI as in diffusers."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from diffusers import WanImageToVideoPipeline, WanTransformer3DModel
from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers
from safetensors.torch import load, load_file, save_file

from labinstruct.models.comfyui import comfyui_files
from labinstruct.models.lora import Lora
from labinstruct.models.saved_lora import load_adapter, merge_adapter
from tests.support.wan_loras import seko_v1, v1022

COMFYUI = os.environ.get("COMFYUI_SOURCE")
RANK, ALPHA = 4, 10


def wan(*experts):
    """It has the sizes of the model in support/comfyui.py."""
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "ffn_dim": 40, "num_layers": 2}
    inputs = {"in_channels": 36, "text_dim": 16, "image_dim": 1280, "added_kv_proj_dim": 24}
    transformers = {name: WanTransformer3DModel(**sizes, **inputs) for name in experts}
    return SimpleNamespace(transformers=transformers, pipeline=WanImageToVideoPipeline)


def save_adapter(folder, *experts):
    """Every linear layer is adapted."""
    lora = Lora(wan(*experts), RANK, ALPHA, seed=0, targets=[".*"])
    for weight in lora.weights.values():
        torch.nn.init.normal_(weight)
    lora.save(folder)
    return lora.weights


@pytest.mark.thorough
@pytest.mark.skipif(not COMFYUI, reason="COMFYUI_SOURCE names no clone of ComfyUI")
def test_comfyui_changes_every_layer_as_diffusers_does(tmp_path):
    save_adapter(tmp_path / "adapter", "transformer")
    files = [tmp_path / f"{name}.safetensors" for name in ("lora", "before", "after")]
    files[0].write_bytes(*comfyui_files(tmp_path / "adapter", "wan").values())
    program = Path(__file__).parents[1] / "support" / "comfyui.py"
    subprocess.run([sys.executable, "-B", "-P", program, COMFYUI, *files], check=True)
    # diffusers has its own table of the vendor's names, so this does not rest on ours.
    before, after = (convert_wan_transformer_to_diffusers(load_file(file)) for file in files[1:])

    family = wan("transformer")
    [model] = family.transformers.values()
    linear = {f"{n}.weight" for n, m in model.named_modules() if isinstance(m, torch.nn.Linear)}
    assert {name for name in before if not before[name].equal(after[name])} == linear
    model.load_state_dict(before)
    load_adapter(family, tmp_path / "adapter")
    model.fuse_lora()
    model.unload_lora()
    torch.testing.assert_close(model.state_dict(), after, atol=1e-4, rtol=0)


def test_each_expert_gets_its_own_weights_and_the_alpha(tmp_path):
    experts = ("transformer", "transformer_2")
    weights = save_adapter(tmp_path, *experts)
    for expert, content in zip(experts, comfyui_files(tmp_path, "wan").values(), strict=True):
        tensors, layer = load(content), "diffusion_model.blocks.1.cross_attn.o"
        ours = weights[f"{expert}.blocks.1.attn2.to_out.0.lora_B.weight"]
        assert tensors[f"{layer}.lora_up.weight"].equal(ours)
        assert tensors[f"{layer}.alpha"].item() == ALPHA
    assert comfyui_files(tmp_path, "ltx") == {}


def changes_in(contents):
    """Add files up as ComfyUI does, and name the sums by the table of diffusers."""
    changes = {}
    for tensors in map(load, contents):
        for key, tensor in tensors.items():
            layer, role = re.fullmatch(r"(.+?)\.(lora_\w+\.weight|alpha|diff|diff_b)", key).groups()
            if role == "lora_down.weight":
                scale = tensors[f"{layer}.alpha"] / len(tensor)
                tensor = scale * tensors[f"{layer}.lora_up.weight"].float() @ tensor.float()
            elif not role.startswith("diff"):
                continue
            kind = "" if "modulation" in layer else ".bias" if role == "diff_b" else ".weight"
            name = f"model.{layer}{kind}"
            changes[name] = changes.get(name, 0) + tensor
    return convert_wan_transformer_to_diffusers(changes)


@pytest.mark.parametrize("kind", ["with alphas", "with differences", "of diffusers", "of peft"])
def test_the_files_add_up_to_the_adapter_on_its_frozen_lora(tmp_path, kind):
    family, adapter, frozen = wan("transformer"), tmp_path / "adapter", tmp_path / "frozen"
    [model] = family.transformers.values()
    save_adapter(adapter, "transformer")
    weights = save_adapter(frozen, "transformer")
    [file] = frozen.iterdir()
    if kind == "of peft":
        names = {key: key.replace("transformer.", "base_model.model.", 1) for key in weights}
        save_file({names[key]: weight.data for key, weight in weights.items()}, file)
        (frozen / "adapter_config.json").write_text(json.dumps({"r": RANK, "lora_alpha": 3}))
    elif kind != "of diffusers":
        tensors, _ = (seko_v1 if kind == "with alphas" else v1022)(model, 0)
        save_file({key: tensor.bfloat16() for key, tensor in tensors.items()}, file)

    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    for lora in (frozen, adapter):
        merge_adapter(family, lora, torch.device("cpu"), renames=True)
    changes = changes_in(comfyui_files(adapter, "wan", frozen).values())
    assert changes.keys() <= before.keys()
    summed = {name: weight + changes.get(name, 0) for name, weight in before.items()}
    torch.testing.assert_close(summed, dict(model.state_dict()), atol=1e-4, rtol=0)


def test_there_is_no_file_if_the_frozen_lora_was_applied_only_in_part(tmp_path):
    save_adapter(adapter := tmp_path / "adapter", "transformer")
    tensors, _ = v1022(wan("transformer").transformers["transformer"], 0)
    save_file(tensors, frozen := tmp_path / "frozen.safetensors")
    assert comfyui_files(adapter, "wan", frozen).keys() == {"", "-frozen"}
    assert comfyui_files(adapter, "wan", frozen, renames=False) == {}
