"""Fine-tune a LoRA adapter with trl, on exactly the prompts that the local judge uses."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

from labinstruct.distill.dataset import Example
from labinstruct.distill.packing import can_pack, pack
from labinstruct.distill.settings import DistillSettings
from labinstruct.errors import InputError, RunStopped
from labinstruct.reward.judges.local import wording
from labinstruct.reward.judges.vlm import VisionLanguageModel
from labinstruct.reward.verdicts import JudgeError
from labinstruct.video.decoding import VideoError
from labinstruct.video.sampling import sample


def fine_tune(examples: Sequence[Example], settings: DistillSettings, out: Path) -> list[float]:
    """Train, save the adapter and the processor in `out`, and return the loss of each update."""
    torch.manual_seed(settings.seed)
    vlm = VisionLanguageModel(settings.model, None)
    rows = [
        {"example": number, "items": items}
        for number, example in enumerate(examples)
        for items in _sequences(len(example.answers), can_pack(vlm))
    ]

    def collate(batch: list[dict[str, Any]]) -> dict[str, Any]:
        [row] = batch
        example = examples[row["example"]]
        answers = [example.answers[item] for item in row["items"]]
        try:
            frames = sample(example.video)
            asked = vlm.prompts(frames.images(), *wording([a.item for a in answers], frames))
        except (VideoError, JudgeError) as error:
            raise InputError(f"{example.video} cannot be used for training: {error}.") from None
        return pack(vlm, *asked, [answer.verdict for answer in answers])

    on_gpu = vlm.model.device.type == "cuda"
    config = SFTConfig(
        output_dir=str(out),
        num_train_epochs=settings.epochs,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=settings.batch_size * round(len(rows) / len(examples)),
        learning_rate=settings.learning_rate,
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
    adapter = LoraConfig(
        r=settings.rank, lora_alpha=2 * settings.rank, target_modules=_language_layers(vlm.model)
    )
    dataset = Dataset.from_list(rows)
    trainer = SFTTrainer(
        vlm.model, config, collate, dataset, processing_class=vlm.processor, peft_config=adapter
    )
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    if not all(map(math.isfinite, losses)):
        raise RunStopped("The loss is not finite. Choose a lower --learning-rate.")
    trainer.model.save_pretrained(out)
    vlm.processor.save_pretrained(out)
    return losses


def _sequences(questions: int, packed: bool) -> list[list[int]]:
    """Return the indices of the questions in each of a video's training sequences."""
    return [list(range(questions))] if packed else [[item] for item in range(questions)]


def _language_layers(model: Any) -> list[str]:
    decoder = set(model.get_decoder().modules())
    layers = model.named_modules()
    return [name for name, one in layers if one in decoder and isinstance(one, torch.nn.Linear)]
