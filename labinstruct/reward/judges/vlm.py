"""Ask a transformers vision-language model many one-word questions about the same images."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from labinstruct.errors import InputError
from labinstruct.liveness import waiting
from labinstruct.reward.judges.local import device_and_dtype
from labinstruct.reward.judges.weights import hub_commit
from labinstruct.reward.verdicts import JudgeError

QUESTION_SLOT = "<<question>>"


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        with waiting():
            yield
    except (ImportError, OSError, ValueError, RuntimeError) as error:
        raise InputError(f"The local judge {name} cannot be loaded: {error}") from None


def load_processor(name: str) -> Any:
    with _loading(name):
        processor = AutoProcessor.from_pretrained(name, revision=hub_commit(name))
    if not hasattr(processor, "image_processor"):
        raise InputError(f"The local judge {name} reads no images. Name a vision-language model.")
    # SmolVLM would cut each frame into 17 tiles, and a video would overflow its context.
    if hasattr(processor.image_processor, "do_image_splitting"):
        processor.image_processor.do_image_splitting = False
    return processor


def _all_equal(tokens: Sequence[int]) -> bool:
    return len(set(tokens)) == 1


class VisionLanguageModel:
    def __init__(self, name: str, device: str | None) -> None:
        device, dtype = device_and_dtype(device)
        self.processor = load_processor(name)
        with _loading(name):
            self.model = AutoModelForImageTextToText.from_pretrained(
                name, revision=hub_commit(name), dtype=dtype, device_map=device
            ).eval()

    @torch.inference_mode()
    def choose(
        self,
        images: Sequence[Image.Image],
        preamble: str,
        questions: Sequence[str],
        words: Sequence[str],
    ) -> list[list[float]]:
        """Return, for each question, the distribution of the reply's first word over `words`.

        The images are encoded once, and each question continues from their key-value cache.
        """
        shared, endings = self.prompts(images, preamble, questions)
        cache = self.model(**shared, use_cache=True, logits_to_keep=1).cache

        word_tokens = [self.first_tokens(word) for word in words]
        probabilities = []
        for ending in endings:
            ids = torch.tensor([ending], device=self.model.device)
            output = self.model(input_ids=ids, cache=copy.deepcopy(cache), logits_to_keep=1)
            logits = output.logits[0, -1].float()
            distribution = torch.stack(
                [logits[tokens].logsumexp(0) for tokens in word_tokens]
            ).softmax(0)
            if not distribution.isfinite().all():
                raise JudgeError("the model's probabilities are not finite")
            probabilities.append(distribution.tolist())
        return probabilities

    def prompts(
        self, images: Sequence[Image.Image], preamble: str, questions: Sequence[str]
    ) -> tuple[dict[str, torch.Tensor], list[list[int]]]:
        """Return the inputs that all questions share, and the remaining tokens of each."""
        prefix, suffix = self._chat(len(images), preamble).split(QUESTION_SLOT)
        # Each prompt is tokenised whole, because the prefix's last tokens depend on what follows.
        prefix_tokens = self._tokens(prefix)
        prompts = [self._tokens(prefix + question + suffix) for question in questions]
        common = len(list(takewhile(_all_equal, zip(prefix_tokens, *prompts, strict=False))))
        shared = self._inputs(prefix, images, dropped_tokens=len(prefix_tokens) - common)
        endings = [prompt[common:] for prompt in prompts]
        self._check_length(shared["input_ids"].shape[1] + max(map(len, endings)))
        return shared, endings

    def reply_token(self, word: str) -> int:
        """Return the token that a reply of `word` starts with. `choose` counts it for `word`."""
        space = "" if self._chat(0, "")[-1].isspace() else " "
        return self._word_tokens(space + word.capitalize())[0]

    def _chat(self, image_count: int, preamble: str) -> str:
        text = {"type": "text", "text": preamble + QUESTION_SLOT}
        message = {"role": "user", "content": [*[{"type": "image"}] * image_count, text]}
        return str(self.processor.apply_chat_template([message], add_generation_prompt=True))

    def _inputs(
        self, text: str, images: Sequence[Image.Image], dropped_tokens: int
    ) -> dict[str, torch.Tensor]:
        inputs = self.processor(
            text=text, images=[list(images)], add_special_tokens=False, return_tensors="pt"
        ).to(self.model.device, self.model.dtype)
        per_token = inputs["input_ids"].shape
        kept = per_token[1] - dropped_tokens
        return {
            name: tensor[:, :kept] if tensor.shape == per_token else tensor
            for name, tensor in inputs.items()
        }

    def _tokens(self, text: str) -> list[int]:
        return list(self.processor.tokenizer.encode(text, add_special_tokens=False))

    def first_tokens(self, word: str) -> list[int]:
        spellings = (space + form for space in ("", " ") for form in (word, word.capitalize()))
        return sorted({self._word_tokens(spelling)[0] for spelling in spellings})

    def _word_tokens(self, spelling: str) -> list[int]:
        # If the space is a token of its own, it would be the first token of every word.
        return [t for t in self._tokens(spelling) if self.processor.tokenizer.decode([t]).strip()]

    def _check_length(self, tokens: int) -> None:
        limit = self.model.config.get_text_config().max_position_embeddings
        if tokens > limit:
            raise JudgeError(f"the video takes {tokens} tokens, but the model's limit is {limit}")
