"""Tiny instances of the real Wan pipeline, and of Stable Diffusion, with random weights."""

import torch
from diffusers import (
    AutoencoderKL,
    DDIMScheduler,
    StableDiffusionPipeline,
    UNet2DConditionModel,
    UniPCMultistepScheduler,
    WanImageToVideoPipeline,
    WanTransformer3DModel,
)
from transformers import (
    CLIPImageProcessor,
    CLIPTextConfig,
    CLIPTextModel,
    CLIPVisionConfig,
    CLIPVisionModel,
)

from labinstruct.sim import networks

GENERATION = """
height = 32
width = 32
fps = 8
steps = 4
guidance = 1
text_tokens = 8
frames = { L1 = 5, L2 = 9 }
"""


def transformer(**changes):
    config = {**networks.transformer().config, "patch_size": (1, 2, 2), "num_layers": 1, **changes}
    return WanTransformer3DModel(**{k: v for k, v in config.items() if not k.startswith("_")})


def save_tiny_text_to_image(folder):
    torch.manual_seed(0)
    blocks = {"block_out_channels": (8,), "norm_num_groups": 4, "layers_per_block": 1}
    unet = UNet2DConditionModel(
        sample_size=8,
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("CrossAttnUpBlock2D",),
        cross_attention_dim=8,
        attention_head_dim=2,
        **blocks,
    )
    tokenizer = networks.tokenizer()
    tokenizer.model_max_length = 77
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    text = CLIPTextConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes)
    StableDiffusionPipeline(
        vae=AutoencoderKL(**blocks),
        text_encoder=CLIPTextModel(text),
        tokenizer=tokenizer,
        unet=unet,
        scheduler=DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).save_pretrained(folder)
    return folder


def save_tiny_wan(folder, variant):
    torch.manual_seed(0)
    parts = {**networks.untrained_pipeline().components, "transformer": transformer()}
    if variant == "2.1":
        vision = CLIPVisionConfig(
            hidden_size=8,
            intermediate_size=16,
            num_hidden_layers=2,
            num_attention_heads=2,
            image_size=16,
            patch_size=8,
        )
        parts["image_encoder"] = CLIPVisionModel(vision)
        parts["image_processor"] = CLIPImageProcessor(size=16, crop_size=16)
        parts["transformer"] = transformer(image_dim=8, added_kv_proj_dim=64)
    elif variant == "a14b":
        parts |= {"transformer_2": transformer(), "boundary_ratio": 0.9}
    elif variant == "5b":
        parts |= {"transformer": transformer(in_channels=16), "expand_timesteps": True}
    elif variant == "unipc":
        parts["scheduler"] = UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3
        )
    WanImageToVideoPipeline(**parts).save_pretrained(folder)
    # Wan 2.1's attention takes the last 512 tokens to be text and the rest to be the photo.
    settings = GENERATION.replace("text_tokens = 8", "") if variant == "2.1" else GENERATION
    (folder / "generation.toml").write_text(settings)
