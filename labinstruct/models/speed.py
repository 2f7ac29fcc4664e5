"""The settings that make a transformer's passes faster or its weights smaller."""

import torch
from diffusers.models.attention_dispatch import attention_backend, dispatch_attention_fn
from torch._inductor import config as inductor_config
from torch.fx.experimental import _config as shape_config

from labinstruct.errors import InputError
from labinstruct.liveness import waiting
from labinstruct.models.base import Family, ModelSpec
from labinstruct.models.settings import LoadingSettings

# A block needs a graph for each kind of pass, and LTX has more kinds than torch's limit of 8.
# Past the limit, the block would run uncompiled.
MAX_GRAPHS = 64
TRIAL_SHAPE = (1, 128, 2, 128)  # [batch, tokens, heads, head width]


def choose_tf32(spec: ModelSpec, device: torch.device, dtype: torch.dtype) -> None:
    """Let a GPU use TF32 for the float32 matrix products that remain in a bfloat16 model."""
    if device.type == "cuda":
        torch.backends.cuda.matmul.allow_tf32 = spec.allows_tf32 and dtype != torch.float32


def require_attention_backend(
    spec: ModelSpec, device: torch.device, dtype: torch.dtype, loading: LoadingSettings
) -> None:
    """Try the back end on small tensors. Being installed does not mean that it can run here."""
    if loading.attention_backend is None:
        return
    inputs = [
        torch.ones(TRIAL_SHAPE, device=device, dtype=dtype, requires_grad=loading.is_trained)
        for _ in ("query", "key", "value")
    ]
    batch, tokens, heads, _ = TRIAL_SHAPE
    mask = inputs[0].new_zeros(batch, heads, 1, tokens) if spec.masks_attention else None
    try:
        with waiting(), attention_backend(loading.attention_backend), torch.enable_grad():
            output = dispatch_attention_fn(*inputs, attn_mask=mask)
            if loading.is_trained:
                torch.autograd.grad(output.sum(), inputs)
    except Exception as error:  # each kernel's package has its own errors
        raise InputError(
            f"attention_backend is {loading.attention_backend!r}, which cannot "
            f"{'train' if loading.is_trained else 'run'} this model on {device} in {dtype}: "
            f"{str(error).rstrip('.')}. Choose another, or leave it out."
        ) from error


def speed_up(family: Family, loading: LoadingSettings) -> None:
    """Call it before sharding, which renames the blocks' classes. The first passes compile."""
    for transformer in family.transformers.values():
        if loading.attention_backend:
            processors = (getattr(module, "processor", None) for module in transformer.modules())
            # diffusers would skip such a transformer in silence.
            if not any(hasattr(processor, "_attention_backend") for processor in processors):
                raise _unsupported("attention_backend", transformer)
            transformer.set_attention_backend(loading.attention_backend)
        if loading.compile:
            if not getattr(transformer, "_repeated_blocks", None):
                raise _unsupported("compile", transformer)
            _configure_compiler()
            transformer.compile_repeated_blocks(dynamic=True)  # one graph for every video size


def store_in_float8(family: Family, loading: LoadingSettings) -> None:
    """Call it after adding the adapter, which would otherwise take its layers' 8-bit dtype."""
    if loading.float8_weights:
        for transformer in family.transformers.values():
            with waiting():
                transformer.enable_layerwise_casting(storage_dtype=torch.float8_e4m3fn)


def _configure_compiler() -> None:
    torch._dynamo.config.recompile_limit = MAX_GRAPHS
    # A block's floats, such as the adapter's scale, never change.
    torch._dynamo.config.specialize_float = True
    # Otherwise, sizes that happen to be equal in the first video are assumed to stay so.
    shape_config.use_duck_shape = False
    # Fused kernels would skip roundings to bfloat16, and other ones with gradients than without.
    # An update would then not see the model that made its rollouts.
    inductor_config.emulate_precision_casts = True


def _unsupported(key: str, transformer: torch.nn.Module) -> InputError:
    return InputError(
        f"{key} is set, but {type(transformer).__name__} does not support it. Leave it out."
    )
