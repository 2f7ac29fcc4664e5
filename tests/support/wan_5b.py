"""Wan 2.2 TI2V 5B with random weights: at its real size, or shrunk in width and depth."""

import torch
from diffusers import (
    AutoencoderKLWan,
    UniPCMultistepScheduler,
    WanImageToVideoPipeline,
    WanTransformer3DModel,
)
from transformers import UMT5Config, UMT5EncoderModel

from labinstruct.sim.networks import tokenizer

REAL = {
    "transformer": {"num_layers": 30, "num_attention_heads": 24, "ffn_dim": 14336},
    "vae": {"base_dim": 160, "decoder_base_dim": 256},
    "text": {"num_layers": 24, "num_heads": 64, "d_model": 4096, "d_ff": 10240},
}
SHRUNK = {
    "transformer": {"num_layers": 2, "num_attention_heads": 1, "ffn_dim": 32},
    "vae": {"base_dim": 4, "decoder_base_dim": 4},
    "text": {"num_layers": 1, "num_heads": 1, "d_model": 16, "d_ff": 16},
}


def parts(size):
    text = UMT5Config(vocab_size=256384, d_kv=64, **size["text"])
    yield "text_encoder", UMT5EncoderModel(text).to(torch.bfloat16)
    transformer = WanTransformer3DModel(
        in_channels=48, out_channels=48, text_dim=text.d_model, **size["transformer"]
    )
    yield "transformer", transformer.bfloat16()
    vae = AutoencoderKLWan(
        z_dim=48,
        latents_mean=[0.0] * 48,
        latents_std=[1.0] * 48,
        is_residual=True,
        in_channels=12,
        out_channels=12,
        patch_size=2,
        scale_factor_spatial=16,
        **size["vae"],
    )
    yield "vae", vae


def save_wan_5b(folder, size, device):
    """The real size takes 24 GB of disk. The weights are drawn on `device`, for speed."""
    torch.manual_seed(0)
    with torch.device(device):
        networks = {name: network.cpu() for name, network in parts(size)}
    scheduler = UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=5
    )
    WanImageToVideoPipeline(
        tokenizer=tokenizer(), scheduler=scheduler, expand_timesteps=True, **networks
    ).save_pretrained(folder)
