"""Random LoRAs for a Wan transformer, with the keys of lightx2v's published files.

The vendor's names are spelt out here, apart from the package's own table.
"""

import re

import torch
from safetensors.torch import save

SEKO_V1 = "Wan2.2-I2V-A14B-4steps-lora-rank64-Seko-V1"
TO_THE_VENDORS = {
    r"attn1": "self_attn",
    r"attn2": "cross_attn",
    r"to_out\.0": "o",
    r"to_([qkv])": r"\1",
    r"add_([kv])_proj": r"\1_img",
    r"norm_added_k": "norm_k_img",
    r"(\d)\.norm2": r"\1.norm3",
    r"ffn\.net\.0\.proj": "ffn.0",
    r"ffn\.net\.2": "ffn.2",
    r"condition_embedder\.(text|time)_embedder\.linear_1": r"\1_embedding.0",
    r"condition_embedder\.(text|time)_embedder\.linear_2": r"\1_embedding.2",
    r"condition_embedder\.time_proj": "time_projection.1",
    r"condition_embedder\.image_embedder\.norm1": "img_emb.proj.0",
    r"condition_embedder\.image_embedder\.ff\.net\.0\.proj": "img_emb.proj.1",
    r"condition_embedder\.image_embedder\.ff\.net\.2": "img_emb.proj.3",
    r"condition_embedder\.image_embedder\.norm2": "img_emb.proj.4",
    r"^proj_out": "head.head",
    r"^scale_shift_table": "head.scale_shift_table",
}


def _vendors_layer_and_kind(parameter):
    for ours, theirs in TO_THE_VENDORS.items():
        parameter = re.sub(ours, theirs, parameter)
    layer, _, kind = parameter.rpartition(".")
    return f"diffusion_model.{layer}", kind


def seko_v1(transformer, seed, rank=4, alpha=2.0, size=0.1):
    """Return a file's tensors, and the change of each parameter: pairs with alphas, in blocks."""
    generator, tensors, changes = torch.Generator().manual_seed(seed), {}, {}
    for name, weight in transformer.named_parameters():
        if name.startswith("blocks.") and weight.ndim == 2:
            layer, _ = _vendors_layer_and_kind(name)
            down = size * torch.randn(rank, weight.shape[1], generator=generator)
            up = size * torch.randn(len(weight), rank, generator=generator)
            tensors |= {f"{layer}.lora_down.weight": down, f"{layer}.lora_up.weight": up}
            tensors[f"{layer}.alpha"] = torch.tensor(alpha)
            if not weight.is_meta:
                changes[name] = alpha / rank * up @ down
    return tensors, changes


def v1022(transformer, seed, rank=4):
    """The same for the later files, which change every parameter, and have no alphas."""
    generator, tensors, changes = torch.Generator().manual_seed(seed), {}, {}
    for name, weight in transformer.named_parameters():
        layer, kind = _vendors_layer_and_kind(name)
        if weight.ndim == 2:
            down = 0.1 * torch.randn(rank, weight.shape[1], generator=generator)
            up = 0.1 * torch.randn(len(weight), rank, generator=generator)
            tensors |= {f"{layer}.lora_down.weight": down, f"{layer}.lora_up.weight": up}
            changes[name] = up @ down
        else:
            suffix = {"weight": "diff", "bias": "diff_b", "scale_shift_table": "diff_m"}[kind]
            changes[name] = 0.1 * torch.randn(weight.shape, generator=generator)
            tensors[f"{layer}.{suffix}"] = changes[name]
    return tensors, changes


def seko_v1_repository(transformer):
    """The files of lightx2v/Wan2.2-Lightning, with another model's pair beside the one wanted."""
    return {
        f"{folder}/{noise}_noise_model.safetensors": save(seko_v1(transformer, seed + n)[0])
        for seed, folder in ((0, SEKO_V1), (2, "Wan2.2-T2V-A14B-4steps-lora-rank64-Seko-V1"))
        for n, noise in enumerate(("high", "low"))
    }


def write_seko_v1(folder, transformer):
    folder.mkdir()
    for name, content in seko_v1_repository(transformer).items():
        if name.startswith(SEKO_V1):
            (folder / name.removeprefix(f"{SEKO_V1}/")).write_bytes(content)
    return folder
