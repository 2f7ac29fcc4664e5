"""The names that Wan's vendor, most trainers and ComfyUI give to the layers of diffusers."""

import re
from collections.abc import Iterable

TRANSFORMER = "WanTransformer3DModel"
ATTENTION = {"to_q": "q", "to_k": "k", "to_v": "v", "to_out.0": "o"}
ATTENTION |= {"norm_q": "norm_q", "norm_k": "norm_k"}
# Wan 2.1 attends to features of the photo. Wan 2.2 has none of these layers.
IMAGE_LAYERS = {
    "attn2.add_k_proj": "cross_attn.k_img",
    "attn2.add_v_proj": "cross_attn.v_img",
    "attn2.norm_added_k": "cross_attn.norm_k_img",
    "condition_embedder.image_embedder.norm1": "img_emb.proj.0",
    "condition_embedder.image_embedder.ff.net.0.proj": "img_emb.proj.1",
    "condition_embedder.image_embedder.ff.net.2": "img_emb.proj.3",
    "condition_embedder.image_embedder.norm2": "img_emb.proj.4",
}
LAYERS = {
    **{f"attn1.{ours}": f"self_attn.{theirs}" for ours, theirs in ATTENTION.items()},
    **{f"attn2.{ours}": f"cross_attn.{theirs}" for ours, theirs in ATTENTION.items()},
    "norm2": "norm3",
    "ffn.net.0.proj": "ffn.0",
    "ffn.net.2": "ffn.2",
    "patch_embedding": "patch_embedding",
    "condition_embedder.time_embedder.linear_1": "time_embedding.0",
    "condition_embedder.time_embedder.linear_2": "time_embedding.2",
    "condition_embedder.time_proj": "time_projection.1",
    "condition_embedder.text_embedder.linear_1": "text_embedding.0",
    "condition_embedder.text_embedder.linear_2": "text_embedding.2",
    "proj_out": "head.head",
    **IMAGE_LAYERS,
}
DOWN, UP, ALPHA = "lora_A.weight", "lora_B.weight", "alpha"

# kohya's trainers write underscores for dots, so all names are looked up in that form.
_OURS = {name.replace(".", "_"): ours for ours, theirs in LAYERS.items() for name in (ours, theirs)}
_ROLES = {
    r"lora_A|lora_down|lora\.down": DOWN,
    r"lora_B|lora_up|lora\.up": UP,
    "alpha": ALPHA,
    "diff": "weight",
    "diff_b": "bias",
}
_KEY = re.compile(
    r"(?:base_model\.model\.|pipe\.dit\.|(?:model\.)?diffusion_model\.|transformer\."
    r"|lora_unet_+|lora_transformer_|lycoris_)*(?:blocks[._](?P<block>\d+)[._])?(?P<rest>.+)"
)
_MODULATION = re.compile(r"(head[._])?(diff_m|modulation\.diff|scale_shift_table\.diff)")


def renamed(keys: Iterable[str]) -> dict[str, str | None]:
    """Map the tensors of a Wan LoRA to the names of diffusers, and an unknown one to None.

    A layer's LoRA becomes `DOWN`, `UP` and `ALPHA` under the layer's name. A plain difference gets
    the name of the parameter that it is added to. The result is empty for a LoRA that diffusers
    loads as it is, and for one of another model.
    """
    names = {key: in_diffusers(key) for key in keys}
    in_blocks = any(name.startswith("blocks.") for name in names.values() if name)
    is_plain = all(
        key.endswith(name) and name.endswith((DOWN, UP)) for key, name in names.items() if name
    )
    return names if in_blocks and not is_plain else {}


def is_of_image_attention(name: str) -> bool:
    return any(f"{layer}." in name for layer in IMAGE_LAYERS)


def in_diffusers(key: str) -> str | None:
    if not (parts := _KEY.fullmatch(key)):
        return None
    block, rest = f"blocks.{parts['block']}." if parts["block"] else "", parts["rest"]
    if _MODULATION.fullmatch(rest):
        return f"{block}scale_shift_table"
    for spellings, role in _ROLES.items():
        match = re.fullmatch(rf"(.+)\.(?:{spellings})(?:\.default)?(?:\.weight)?", rest)
        if match and (layer := _OURS.get(match[1].replace(".", "_"))):
            return f"{block}{layer}.{role}"
    return None
