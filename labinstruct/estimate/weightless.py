"""Load a model from its configuration files alone: the real architecture, with no weights.

Each family's own `load` runs unchanged, and only the libraries' `from_pretrained` are replaced.
That affects every thread, so only a dry run may do it.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from accelerate import init_empty_weights
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from labinstruct.files import read_json
from labinstruct.models.base import Family
from labinstruct.models.hub import configuration_folder
from labinstruct.models.loading import load_family
from labinstruct.models.registry import Model
from labinstruct.models.settings import LoadingSettings

CHARACTERS_PER_TOKEN = 4
# Qwen3-VL finds a picture in its prompt by these tokens' ids, which its configuration gives.
PICTURE_TOKENS = {
    "<|vision_start|>": "vision_start_token_id",
    "<|vision_end|>": "vision_end_token_id",
    "<|image_pad|>": "image_token_id",
    "<|video_pad|>": "video_token_id",
}
CHAT_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


def load_weightless(
    model: Model, device: torch.device, dtype: str, loading: LoadingSettings
) -> Family:
    """Like `load_family`, but parameters are on the meta device. Buffers are on the CPU."""
    folder = configuration_folder(model.name, model.commit)
    # These need packages or a real device, and change neither the weights nor the FLOPs.
    left_out = {"safety_checker": False, "attention_backend": None, "compile": False}
    plain = loading.model_copy(update=left_out | {"frozen_lora": None})
    with _from_configuration(folder), torch.random.fork_rng(devices=[]):
        return load_family(replace(model, name=str(folder)), device, dtype, plain)


def weightless_judge(name: str) -> Any:
    """Build a vision-language model on the meta device, in the dtype in which it is stored."""
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    dtype = config.dtype or config.get_text_config().dtype
    with init_empty_weights():
        judge = transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype)
    judge.tie_weights()
    return judge


def weight_bytes(network: torch.nn.Module) -> int:
    return sum(weight.nbytes for weight in network.parameters())


@contextmanager
def _from_configuration(folder: Path) -> Iterator[None]:
    def part(path: str, options: dict[str, Any]) -> Path:
        """A modular pipeline names a component's repository, even if the component is local."""
        return folder / (options.get("subfolder") or Path(path).name)

    def precision(options: dict[str, Any]) -> Any:
        return options.get("dtype") or options.get("torch_dtype") or torch.float32

    def of_diffusers(kind: Any, path: str, **options: Any) -> Any:
        with init_empty_weights():
            network = kind.from_config(kind.load_config(part(path, options)))
        _cast(network, precision(options), kind._keep_in_fp32_modules or [])
        return network.eval()

    def of_transformers(kind: Any, path: str, **options: Any) -> Any:
        config = kind.config_class.from_pretrained(part(path, options))
        with init_empty_weights():
            network = kind._from_config(config, dtype=precision(options))
        network.tie_weights()
        return network.eval()

    def tokenizer(*_: Any, **__: Any) -> Any:
        return _stand_in_tokenizer(folder)

    loaders: dict[Any, Any] = {
        diffusers.ModelMixin: of_diffusers,
        transformers.PreTrainedModel: of_transformers,
        transformers.PreTrainedTokenizerBase: tokenizer,
        transformers.AutoTokenizer: tokenizer,
    }
    with ExitStack() as stack:
        for base, loader in loaders.items():
            stack.callback(setattr, base, "from_pretrained", vars(base)["from_pretrained"])
            base.from_pretrained = classmethod(loader)
        yield


def _cast(network: torch.nn.Module, dtype: torch.dtype, kept_in_fp32: list[str]) -> None:
    """Cast the weights as diffusers does when it reads a checkpoint."""
    for name, tensor in network.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and not set(name.split(".")) & set(kept_in_fp32):
            tensor.data = tensor.data.to(dtype)


def _stand_in_tokenizer(folder: Path) -> Any:
    """Build a tokenizer that gives about the right number of tokens. Their ids do not matter."""
    config_file = folder / "text_encoder" / "config.json"
    config = read_json(config_file) if config_file.exists() else {}
    vocabulary = {"<pad>": 0, "<unk>": 1}
    for number, (token, key) in enumerate(PICTURE_TOKENS.items(), len(vocabulary)):
        vocabulary[token] = config.get(key, number)
    pieces = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    pieces.pre_tokenizer = pre_tokenizers.Split(Regex(f".{{1,{CHARACTERS_PER_TOKEN}}}"), "isolated")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=pieces,
        pad_token="<pad>",
        unk_token="<unk>",
        eos_token="<pad>",
        extra_special_tokens=list(PICTURE_TOKENS),
        chat_template=CHAT_TEMPLATE,
    )
