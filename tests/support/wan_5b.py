"""Wan 2.2 TI2V 5B with random weights: at its real size, or shrunk in width and depth."""

import torch
from diffusers import (
    AutoencoderKLWan,
    UniPCMultistepScheduler,
    WanImageToVideoPipeline,
    WanTransformer3DModel,
)
from transformers import UMT5Config, UMT5EncoderModel
from transformers.modeling_utils import local_torch_dtype

from labinstruct.sim.networks import tokenizer
from tests.support.real_size import UMT5_XXL, WAN_2_2_VAE, WAN_5B

REAL = {"transformer": {}, "vae": {}, "text": {}}
SHRUNK = {
    "transformer": {"num_layers": 2, "num_attention_heads": 1, "ffn_dim": 32},
    "vae": {"base_dim": 4, "decoder_base_dim": 4},
    "text": {"num_layers": 1, "num_heads": 1, "d_model": 16, "d_ff": 16},
}


def parts(size):
    text = UMT5Config(**UMT5_XXL.to_dict() | size["text"])
    yield "text_encoder", UMT5EncoderModel(text).to(torch.bfloat16)
    transformer = WAN_5B | size["transformer"] | {"text_dim": text.d_model}
    with local_torch_dtype(torch.bfloat16):  # in float32 first, it would take 20 GB
        network = WanTransformer3DModel(**transformer)
    yield "transformer", network
    yield "vae", AutoencoderKLWan(**WAN_2_2_VAE | size["vae"])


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
