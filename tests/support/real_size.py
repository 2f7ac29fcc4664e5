"""The configuration files of each model at its real size, with no weights and no tokenizer.

Only what differs from a class's defaults is written. The sizes come from the repositories
Wan-Video/Wan2.1, Wan-Video/Wan2.2, NVIDIA/cosmos-framework and MiniMax-AI/MiniMax-H3, and from
diffusers' conversion scripts for Wan and LTX 2.3.
"""

import json

import diffusers
import transformers

from tests.support.data import write_json

UMT5_XXL = transformers.UMT5Config(
    vocab_size=256384, d_model=4096, d_kv=64, d_ff=10240, num_layers=24, num_heads=64
)
# The recipes' judge. These sizes are those with which open inference engines load it.
QWEN_3_5_27B = transformers.Qwen3_5Config(
    text_config={
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_hidden_layers": 64,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "linear_num_value_heads": 48,
    },
    vision_config={"out_hidden_size": 5120},
    dtype="bfloat16",
)
CLIP_VIT_H = transformers.CLIPVisionConfig(
    hidden_size=1280,
    intermediate_size=5120,
    num_hidden_layers=32,
    num_attention_heads=16,
    patch_size=14,
)
GEMMA_3_12B = transformers.Gemma3Config(
    text_config={
        "hidden_size": 3840,
        "intermediate_size": 15360,
        "num_hidden_layers": 48,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "sliding_window": 1024,
    },
    vision_config={
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_hidden_layers": 27,
        "num_attention_heads": 16,
        "image_size": 896,
        "patch_size": 14,
        "vision_use_head": False,
    },
)
QWEN3_32B = {
    "hidden_size": 5120,
    "intermediate_size": 25600,
    "num_hidden_layers": 64,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
}
QWEN3_VL_32B = transformers.Qwen3VLConfig(
    text_config=QWEN3_32B, vision_config={"out_hidden_size": 5120}
)
QWEN3_VL_PICTURES = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "size": {"longest_edge": 16777216, "shortest_edge": 65536},
    "patch_size": 16,
}
UNIPC = (
    "UniPCMultistepScheduler",
    {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 5},
)
WAN_14B = {"num_layers": 40, "num_attention_heads": 40, "ffn_dim": 13824, "in_channels": 36}
WAN_5B = {"num_layers": 30, "num_attention_heads": 24, "ffn_dim": 14336}
WAN_5B |= {"in_channels": 48, "out_channels": 48}
WAN_2_2_VAE = {
    "base_dim": 160,
    "decoder_base_dim": 256,
    "z_dim": 48,
    "latents_mean": [0.0] * 48,
    "latents_std": [1.0] * 48,
    "is_residual": True,
    "in_channels": 12,
    "out_channels": 12,
    "patch_size": 2,
    "scale_factor_spatial": 16,
}
WAN = {
    "_class_name": "WanImageToVideoPipeline",
    "tokenizer": ("T5Tokenizer", {}),
    "text_encoder": ("UMT5EncoderModel", UMT5_XXL),
    "vae": ("AutoencoderKLWan", {}),
    "scheduler": UNIPC,
}
COSMOS = {
    "_class_name": "Cosmos3OmniPipeline",
    "text_tokenizer": ("Qwen2Tokenizer", {}),
    "vae": ("AutoencoderKLWan", WAN_2_2_VAE),
    "scheduler": UNIPC,
    "enable_safety_checker": False,
}
LTX_TRANSFORMER = {
    **dict.fromkeys(("gated_attn", "cross_attn_mod", "perturbed_attn"), True),
    **dict.fromkeys(("audio_gated_attn", "audio_cross_attn_mod"), True),
    "rope_type": "split",
    "use_prompt_embeddings": False,
}
LTX_CONNECTORS = {
    "per_modality_projections": True,
    "proj_bias": True,
    "rope_type": "split",
    **{
        f"{track}_{key}": value
        for track, head in (("video", 128), ("audio", 64))
        for key, value in {
            "connector_num_attention_heads": 32,
            "connector_attention_head_dim": head,
            "connector_num_layers": 8,
            "gated_attn": True,
        }.items()
    },
}
LTX_VAE = {
    "block_out_channels": (256, 512, 1024, 1024),
    "layers_per_block": (4, 6, 4, 2, 2),
    "decoder_block_out_channels": (256, 512, 512, 1024),
    "decoder_layers_per_block": (4, 6, 4, 2, 2),
    "decoder_spatio_temporal_scaling": (True,) * 4,
    "decoder_inject_noise": (False,) * 5,
    "upsample_type": ("spatiotemporal", "spatiotemporal", "temporal", "spatial"),
    "upsample_residual": (False,) * 4,
    "upsample_factor": (2, 2, 1, 2),
    "decoder_causal": False,
    "decoder_spatial_padding_mode": "zeros",
    "spatial_compression_ratio": 32,
    "temporal_compression_ratio": 8,
}
LTX_SCHEDULE = {
    "use_dynamic_shifting": True,
    "base_image_seq_len": 1024,
    "base_shift": 0.95,
    "max_shift": 2.05,
    "shift_terminal": 0.1,
}
# By the name of the model's recipe.
PIPELINES = {
    "wan2.2-i2v-a14b": WAN
    | {
        "transformer": ("WanTransformer3DModel", WAN_14B),
        "transformer_2": ("WanTransformer3DModel", WAN_14B),
        "boundary_ratio": 0.9,
    },
    "wan2.2-ti2v-5b": WAN
    | {
        "transformer": ("WanTransformer3DModel", WAN_5B),
        "vae": ("AutoencoderKLWan", WAN_2_2_VAE),
        "expand_timesteps": True,
    },
    "wan2.1-i2v-14b": WAN
    | {
        "transformer": (
            "WanTransformer3DModel",
            WAN_14B | {"image_dim": 1280, "added_kv_proj_dim": 5120},
        ),
        "image_encoder": ("CLIPVisionModel", CLIP_VIT_H),
        "image_processor": ("CLIPImageProcessor", {}),
    },
    "ltx2.3": {
        "_class_name": "LTX2ImageToVideoPipeline",
        "tokenizer": ("GemmaTokenizer", {}),
        "text_encoder": ("Gemma3ForConditionalGeneration", GEMMA_3_12B),
        "connectors": ("LTX2TextConnectors", LTX_CONNECTORS),
        "transformer": ("LTX2VideoTransformer3DModel", LTX_TRANSFORMER),
        "vae": ("AutoencoderKLLTX2Video", LTX_VAE),
        "audio_vae": ("AutoencoderKLLTX2Audio", {}),
        "vocoder": ("LTX2VocoderWithBWE", {}),
        "scheduler": ("FlowMatchEulerDiscreteScheduler", LTX_SCHEDULE),
    },
    "cosmos3-nano": COSMOS | {"transformer": ("Cosmos3OmniTransformer", {})},
    "cosmos3-super": COSMOS | {"transformer": ("Cosmos3OmniTransformer", QWEN3_32B)},
    "minimax-h3": {
        "_class_name": "MiniMaxH3ModularPipeline",
        "_blocks_class_name": "MiniMaxH3Blocks",
        "tokenizer": ("Qwen2Tokenizer", {}),
        "processor": ("Qwen3VLProcessor", QWEN3_VL_PICTURES),
        "text_encoder": ("Qwen3VLForConditionalGeneration", QWEN3_VL_32B),
        "transformer": ("MiniMaxH3Transformer3DModel", {}),
        "vae": ("AutoencoderKLMiniMaxH3", {}),
        "audio_vae": (
            "AutoencoderKLMiniMaxH3Audio",
            {"latents_mean": [0.0] * 32, "latents_std": [1.0] * 32},
        ),
        "scheduler": ("MiniMaxH3Scheduler", {"shift": 12.0}),
        "audio_scheduler": ("MiniMaxH3Scheduler", {"shift": 3.0}),
    },
}


def write_configuration(folder, name):
    index = {"_diffusers_version": diffusers.__version__}
    is_modular = "_blocks_class_name" in PIPELINES[name]
    for part, entry in PIPELINES[name].items():
        index[part] = _write_part(folder / part, *entry) if isinstance(entry, tuple) else entry
        if is_modular and isinstance(entry, tuple):
            source = {"pretrained_model_name_or_path": str(folder), "subfolder": part}
            index[part] = [*index[part], {"type_hint": index[part], **source}]
    write_json(folder / ("modular_model_index.json" if is_modular else "model_index.json"), index)
    return folder


def _write_part(folder, kind, config):
    """Returns the part's entry in the pipeline's index."""
    if not isinstance(config, dict):
        write_json(folder / "config.json", json.loads(config.to_json_string()))
    elif "Processor" in kind:
        write_json(folder / "preprocessor_config.json", config)
        videos = {"video_processor_type": "Qwen3VLVideoProcessor"}  # of no use to Wan's
        write_json(folder / "video_preprocessor_config.json", videos)
    elif "Tokenizer" not in kind:
        file = "scheduler_config.json" if "Scheduler" in kind else "config.json"
        write_json(folder / file, {"_class_name": kind, **config})
    if hasattr(transformers, kind):
        return ["transformers", kind]
    return ["diffusers" if hasattr(diffusers, kind) else "ltx2", kind]
