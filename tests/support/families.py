"""A tiny instance of every real pipeline class, with random weights, saved as on the Hub."""

from dataclasses import replace
from pathlib import Path

import diffusers
import torch
import transformers
from diffusers.pipelines.ltx2 import LTX2Vocoder
from tokenizers import Tokenizer, models, pre_tokenizers

from labinstruct import load_tasks
from labinstruct.models.registry import Model
from labinstruct.models.settings import PLAIN, GenerationSettings
from labinstruct.sim import networks
from tests.support import sampling
from tests.support.data import write_tasks
from tests.support.pipelines import save_tiny_wan

MODELS = ["2.1", "a14b", "5b", "ltx", "cosmos", "minimax"]
EXAMPLE = f"{Path(__file__).parents[2] / 'examples' / 'hunyuan_video_15.py'}:HunyuanVideo15"
USERS_FAMILIES = {"hunyuan": EXAMPLE}
WIDTH = 16
SPECIAL = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
WORDS = [*networks.WORDS, "<eos>", "not", "32x64", *SPECIAL]
SIZE = "height = 32\nwidth = 64\nsteps = 4\nguidance = 1\n"


class TinyModels:
    """Each is saved when it is first asked for, and loaded as a user's model is."""

    def __init__(self, root):
        self._root = root
        [self.task] = load_tasks(write_tasks(root / "data", "t", ["L1"]))

    def folder(self, name):
        if not (self._root / name).exists():
            save_tiny(self._root / name, name)
        return self._root / name

    def model(self, name):
        return Model.find(str(self.folder(name)), family=USERS_FAMILIES.get(name))

    def flags(self, name):
        """Return the flags that make `train` use this model."""
        flags = ["--model.path", self.folder(name)]
        if name in USERS_FAMILIES:
            flags += ["--model.family", USERS_FAMILIES[name]]
        return flags

    def load(self, name, dtype="float32", loading=PLAIN, **settings):
        model = self.model(name)
        video = model.complete(GenerationSettings(**settings))
        size = (video.width, video.height)  # the video takes the photo's shape
        task = replace(self.task, first_frame=self._root / f"{size}.png")
        self.task.photo().resize(size).save(task.first_frame)
        return sampling.load(model, dtype, loading), task, model.params(task, video)


def save_tiny(folder, name):
    torch.manual_seed(0)
    short = "fps = 8\nframes = { L1 = 9, L2 = 17 }\n"
    match name:
        case "ltx" | "ltx-deep":  # only the deep one has the block that guidance skips
            pipeline, settings = ltx(29 if name == "ltx-deep" else 2), short + "text_tokens = 128"
        case "cosmos" | "cosmos-native":
            pipeline, settings = cosmos(name == "cosmos-native"), short + "shift = 3"
        case "minimax":
            pipeline, settings = minimax(), "frames = { L1 = 124, L2 = 141 }"
        case "hunyuan":
            pipeline, settings = hunyuan(), short + "text_tokens = 16"
        case _:
            save_tiny_wan(folder, name)
            return
    pipeline.save_pretrained(str(folder))
    (folder / "generation.toml").write_text(SIZE + settings)


def tokenizer():
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words,
        pad_token="<pad>",
        unk_token="<unk>",
        eos_token="<eos>",
        extra_special_tokens=SPECIAL,
        chat_template="{% for message in messages %}{{ message.content }} {% endfor %}",
    )


def language_model(layers):
    return {
        "vocab_size": len(WORDS),
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": layers,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 8,
    }


def statistics(channels):
    """Not 0 and 1, with which a forgotten normalisation would pass."""
    return {
        "latents_mean": torch.linspace(-0.3, 0.3, channels).tolist(),
        "latents_std": torch.linspace(0.7, 1.4, channels).tolist(),
    }


def ltx(layers):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    gemma = transformers.Gemma3Config(
        text_config=language_model(1),
        vision_config={**vision, "num_hidden_layers": 1, "image_size": 16, "patch_size": 8},
        mm_tokens_per_image=4,
    )
    connectors = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 1}
    vae = diffusers.AutoencoderKLLTX2Video(
        latent_channels=8,
        block_out_channels=(8, 8, 8, 8),
        decoder_block_out_channels=(16, 32, 64),
        layers_per_block=(1,) * 5,
        decoder_layers_per_block=(0, 0, 0, 0),
        spatial_compression_ratio=32,
        temporal_compression_ratio=8,
        decoder_spatial_padding_mode="zeros",
    )
    for name, values in statistics(8).items():
        getattr(vae, name).copy_(torch.tensor(values))
    return diffusers.LTX2ImageToVideoPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(
            use_dynamic_shifting=True,
            base_image_seq_len=1024,
            base_shift=0.95,
            max_shift=2.05,
            shift_terminal=0.1,
        ),
        vae=vae,
        audio_vae=diffusers.AutoencoderKLLTX2Audio(
            base_channels=16, ch_mult=(1,), num_res_blocks=1, latent_channels=2, mel_bins=32
        ),
        text_encoder=transformers.Gemma3ForConditionalGeneration(gemma),
        tokenizer=tokenizer(),
        connectors=diffusers.LTX2TextConnectors(
            caption_channels=WIDTH,
            text_proj_in_factor=2,
            per_modality_projections=True,
            video_hidden_dim=WIDTH,
            audio_hidden_dim=WIDTH,
            **{f"{t}_connector_{k}": v for t in ("video", "audio") for k, v in connectors.items()},
        ),
        transformer=diffusers.LTX2VideoTransformer3DModel(
            in_channels=8,
            out_channels=8,
            audio_in_channels=16,
            audio_out_channels=16,
            num_layers=layers,
            use_prompt_embeddings=False,
            perturbed_attn=True,
            **{
                track + key: value
                for track in ("", "audio_")
                for key, value in {
                    "num_attention_heads": 2,
                    "attention_head_dim": 8,
                    "cross_attention_dim": WIDTH,
                    "gated_attn": True,
                    "cross_attn_mod": True,
                }.items()
            },
        ),
        vocoder=LTX2Vocoder(
            in_channels=64,
            hidden_channels=4,
            upsample_kernel_sizes=[2],
            upsample_factors=[2],
            resnet_kernel_sizes=[3],
            resnet_dilations=[[1]],
        ),
    )


def cosmos(native_schedule):
    channels = networks.LATENT_CHANNELS
    return diffusers.Cosmos3OmniPipeline(
        transformer=diffusers.Cosmos3OmniTransformer(
            latent_channel=channels,
            patch_latent_dim=4 * channels,
            rope_axes_dim=(2, 1, 1),
            **language_model(2),
        ),
        text_tokenizer=tokenizer(),
        vae=networks.vae(),
        # Of first order and uncorrected, UniPC is Euler. Karras sigmas would ignore the shift.
        scheduler=diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction",
            use_flow_sigmas=True,
            use_karras_sigmas=True,
            solver_order=1,
            disable_corrector=list(range(10)),
        ),
        enable_safety_checker=False,
        use_native_flow_schedule=native_schedule,
    )


def hunyuan():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    qwen = transformers.Qwen2_5_VLTextConfig(**language_model(3), rope_parameters=rope)
    byt5 = transformers.T5Config(
        vocab_size=384, d_model=WIDTH, d_kv=8, d_ff=WIDTH, num_layers=1, num_heads=2
    )
    siglip = transformers.SiglipVisionConfig(
        hidden_size=WIDTH,
        intermediate_size=WIDTH,
        num_hidden_layers=1,
        num_attention_heads=2,
        image_size=16,
        patch_size=8,
    )
    words = tokenizer()
    # The pipeline drops the first 108 tokens, which are the real template's system message.
    words.chat_template = "{{ 'not ' * 108 }}{{ messages[-1].content }} <eos>"
    return diffusers.HunyuanVideo15ImageToVideoPipeline(
        text_encoder=transformers.Qwen2_5_VLTextModel(qwen),
        tokenizer=words,
        text_encoder_2=transformers.T5EncoderModel(byt5),
        tokenizer_2=transformers.ByT5Tokenizer(),
        image_encoder=transformers.SiglipVisionModel(siglip),
        feature_extractor=transformers.SiglipImageProcessor(size={"height": 16, "width": 16}),
        transformer=diffusers.HunyuanVideo15Transformer3DModel(
            in_channels=9,
            out_channels=4,
            num_attention_heads=2,
            attention_head_dim=8,
            num_layers=2,
            num_refiner_layers=1,
            text_embed_dim=WIDTH,
            text_embed_2_dim=WIDTH,
            image_embed_dim=WIDTH,
            rope_axes_dim=(4, 2, 2),
        ),
        vae=diffusers.AutoencoderKLHunyuanVideo15(
            latent_channels=4, block_out_channels=(4, 8, 8, 8, 8), layers_per_block=0
        ),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=7.0),
        guider=diffusers.ClassifierFreeGuidance(6.0),
    )


def minimax():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    qwen = transformers.Qwen3VLConfig(
        text_config={**language_model(51), "rope_parameters": rope},  # H3 reads layer 50
        vision_config={
            "depth": 1,
            "hidden_size": WIDTH,
            "intermediate_size": WIDTH,
            "num_heads": 2,
            "out_hidden_size": WIDTH,
            "num_position_embeddings": 16,
            "deepstack_visual_indexes": [0],
        },
        **{
            f"{name}_token_id": WORDS.index(token)
            for name, token in zip(
                ("vision_start", "vision_end", "image", "video"), SPECIAL, strict=True
            )
        },
    )
    pictures = transformers.Qwen2VLImageProcessor(patch_size=16, min_pixels=32**2, max_pixels=64**2)
    pipeline = diffusers.MiniMaxH3Blocks().init_pipeline()
    pipeline.update_components(
        text_encoder=transformers.Qwen3VLForConditionalGeneration(qwen),
        tokenizer=tokenizer(),
        processor=transformers.Qwen3VLProcessor(
            pictures, tokenizer(), transformers.Qwen3VLVideoProcessor()
        ),
        vae=diffusers.AutoencoderKLMiniMaxH3(
            latent_channels=4,
            block_out_channels=(4,) * 4,
            layers_per_block=1,
            spatial_downsample_factors=(2, 2, 2, 2),
            temporal_downsample_factors=(1, 2, 2, 1),
            norm_num_groups=2,
            decoder_num_layers=1,
            decoder_num_attention_heads=2,
            decoder_attention_head_dim=8,
            **statistics(4),
        ),
        audio_vae=diffusers.AutoencoderKLMiniMaxH3Audio(
            encoder_dim=4,
            encoder_rates=(2,),
            latent_dim=16,
            latent_channels=8,
            num_attention_heads=2,
            decoder_dim=8,
            decoder_rates=(2,),
            decoder_kernel_sizes=(4,),
            resblock_kernel_sizes=(3,),
            resblock_dilation_sizes=((1,),),
            **statistics(8),
        ),
        transformer=diffusers.MiniMaxH3Transformer3DModel(
            num_attention_heads=2,
            attention_head_dim=8,
            hidden_size=WIDTH,
            num_layers=2,
            num_refiner_layers=1,
            ffn_dim=WIDTH,
            in_channels=4,
            audio_in_channels=8,
            text_dim=WIDTH,
            freq_dim=8,
            time_embed_hidden_dim=WIDTH,
            time_embed_dim=WIDTH,
            rope_freq_dim=1,
        ),
        scheduler=diffusers.MiniMaxH3Scheduler(shift=12.0),
        audio_scheduler=diffusers.MiniMaxH3Scheduler(shift=3.0),
    )
    return pipeline
