"""Fine-tune the student with trl, on exactly the prompts that the local judge uses."""

import logging
import math
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import ProgressCallback
from trl import SFTConfig, SFTTrainer

from labinstruct.errors import InputError, RunStopped
from labinstruct.reward.judges.local import wording
from labinstruct.reward.judges.vlm import VisionLanguageModel
from labinstruct.reward.verdicts import JudgeError
from labinstruct.tools.distill.dataset import Example
from labinstruct.tools.distill.packing import IGNORE_INDEX, batch_of, can_pack, pack
from labinstruct.tools.distill.settings import DistillSettings
from labinstruct.video.decoding import VideoError
from labinstruct.video.sampling import sample

logger = logging.getLogger(__name__)

WARMUP_SHARE = 0.05
MAX_KEPT_BYTES = 2 * 2**30
# What SmolVLM, Qwen-VL and the LLaVA family call the layers between vision and language.
CONNECTOR = re.compile("connector|merger|projector")


def fine_tune(examples: Sequence[Example], settings: DistillSettings, out: Path) -> list[float]:
    """Train, save the weights and the processor in `out`, and return the loss of each update."""
    torch.manual_seed(settings.seed)
    vlm = VisionLanguageModel(settings.model, None)
    if settings.micro_batch_size > 1 and not can_pack(vlm):
        raise InputError(
            f"{settings.model} is trained on one question at a time. Leave out --micro-batch-size."
        )
    dtype, adapter = vlm.model.dtype, None
    if settings.tune == "all":
        vlm.model.float()  # bfloat16 would round small updates away
    else:
        layers = _adapted_layers(vlm.model, settings)
        adapter = LoraConfig(r=settings.rank, lora_alpha=2 * settings.rank, target_modules=layers)

    collate = Collator(vlm, examples, settings)
    trainer = WeightedTrainer(
        vlm.model,
        _config(settings, len(examples), len(collate.sequences), vlm.model.device, out),
        collate,
        Dataset.from_dict({"sequence": range(len(collate.sequences))}),
        processing_class=vlm.processor,
        peft_config=adapter,
    )
    if trainer.pop_callback(ProgressCallback):
        trainer.add_callback(LossInProgressBar)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    if not all(map(math.isfinite, losses)):
        raise RunStopped("The loss is not finite. Choose a lower --learning-rate.")
    if settings.tune == "all":
        trainer.model.to(dtype)
    trainer.model.save_pretrained(out)
    vlm.processor.save_pretrained(out)
    return losses


def answer_weights(examples: Sequence[Example], balance: float) -> list[list[float]]:
    """Weigh each answer by how rare it is for its question. The weights have a mean of 1.

    Balancing all questions together would still pay the student for telling from a question's
    text whether it usually fails.
    """
    answers = [answer for example in examples for answer in example.answers]
    asked = Counter(answer.item.question for answer in answers)
    given = Counter((answer.item.question, answer.verdict) for answer in answers)
    rarity = {key: (asked[key[0]] / count) ** balance for key, count in given.items()}
    mean = fmean(list(rarity.values()), list(given.values()))
    return [[rarity[a.item.question, a.verdict] / mean for a in e.answers] for e in examples]


class Collator:
    """Builds batches of training sequences, and keeps as many as fit for the later epochs."""

    def __init__(
        self, vlm: VisionLanguageModel, examples: Sequence[Example], settings: DistillSettings
    ) -> None:
        self._vlm, self._examples = vlm, examples
        self._weights = answer_weights(examples, settings.balance)
        self._kept: dict[int, dict[str, torch.Tensor]] = {}
        self._free_bytes = MAX_KEPT_BYTES if settings.epochs > 1 else 0
        # A sequence is the index of a video, and the indices of some of its questions.
        self.sequences: list[tuple[int, list[int]]] = []
        for number, example in enumerate(examples):
            items = list(range(len(example.answers)))
            groups = [items] if can_pack(vlm) else [[item] for item in items]
            self.sequences += [(number, group) for group in groups]

    def __call__(self, rows: list[dict[str, int]]) -> dict[str, torch.Tensor]:
        indices = [row["sequence"] for row in rows]
        return batch_of([self._kept.get(index) or self._build(index) for index in indices])

    def _build(self, index: int) -> dict[str, torch.Tensor]:
        number, items = self.sequences[index]
        example = self._examples[number]
        answers = [example.answers[item] for item in items]
        try:
            frames = sample(example.video)
            asked = self._vlm.prompts(frames.images(), *wording([a.item for a in answers], frames))
        except (VideoError, JudgeError) as error:
            raise InputError(f"{example.video} cannot be used for training: {error}.") from None
        inputs = pack(self._vlm, *asked, [answer.verdict for answer in answers])
        inputs["weights"] = torch.tensor([self._weights[number][item] for item in items])
        if (size := sum(tensor.nbytes for tensor in inputs.values())) <= self._free_bytes:
            self._kept[index] = inputs
            self._free_bytes -= size
        return inputs


class WeightedTrainer(SFTTrainer):  # type: ignore[misc]
    """Takes the loss of the answer words, with the weight of each in `inputs["weights"]`."""

    loss_is_scaled_for_ga = False

    def compute_loss(self, model: Any, inputs: dict[str, Any], *_: Any, **__: Any) -> torch.Tensor:
        weights, next_tokens = inputs.pop("weights"), inputs.pop("labels")[:, 1:]
        # The logits of every frame's tokens would take more memory than the model.
        positions = (next_tokens != IGNORE_INDEX).any(0).nonzero()[:, 0]
        logits = model(**inputs, use_cache=False, logits_to_keep=positions).logits
        targets = next_tokens[:, positions]
        is_answer = targets != IGNORE_INDEX
        losses = torch.nn.functional.cross_entropy(
            logits[is_answer].float(), targets[is_answer], reduction="none"
        )
        loss: torch.Tensor = (weights * losses).mean()
        return loss


class LossInProgressBar(ProgressCallback):  # type: ignore[misc]
    """Shows the latest loss, in place of a line for each of thousands of updates."""

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if self.training_bar is not None and "loss" in logs:
            self.training_bar.set_postfix(loss=logs["loss"], refresh=False)


def _config(
    settings: DistillSettings, videos: int, sequences: int, device: torch.device, out: Path
) -> SFTConfig:
    on_gpu = device.type == "cuda"
    passes = settings.batch_size // settings.micro_batch_size * round(sequences / videos)
    return SFTConfig(
        output_dir=str(out),
        num_train_epochs=settings.epochs,
        per_device_train_batch_size=settings.micro_batch_size,
        gradient_accumulation_steps=passes,
        learning_rate=settings.learning_rate,
        warmup_steps=int(WARMUP_SHARE * settings.epochs * videos / settings.batch_size),
        seed=settings.seed % 2**32,
        bf16=on_gpu,
        use_cpu=not on_gpu,
        activation_checkpointing=on_gpu,
        max_length=None,
        dataset_kwargs={"skip_prepare_dataset": True},
        remove_unused_columns=False,
        dataloader_pin_memory=False,
        save_strategy="no",  # trl's checkpoints contain pickles
        logging_steps=1,
        logging_nan_inf_filter=False,
        report_to="none",
    )


def _adapted_layers(model: Any, settings: DistillSettings) -> list[str]:
    linear = {name: one for name, one in model.named_modules() if isinstance(one, torch.nn.Linear)}
    decoder = set(model.get_decoder().modules())
    language = [name for name, one in linear.items() if one in decoder]
    if settings.tune == "language":
        return language
    if not (connector := [name for name in linear if CONNECTOR.search(name)]):
        logger.info(f"{settings.model} has no known connector, so only its language is tuned.")
    return language + connector
