"""Estimate how many GPUs a served judge needs to keep up with the videos."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from labinstruct.estimate.hardware import Hardware
from labinstruct.llm.usage import Usage
from labinstruct.reward.judges.settings import JudgeSettings

logger = logging.getLogger(__name__)

# In prefill, a parameter takes 2 FLOPs a token. The third is for attention and the image encoder.
FLOPS_PER_PARAMETER = 3
# In decoding, a GPU reads all weights once for each token of a batch of replies.
BYTES_PER_SECOND = 2e12  # 60 % of an H100's bandwidth
REPLIES_PER_BATCH = 16
WEIGHTS_SHARE = 0.5  # of a GPU's memory. The key-value cache needs the rest.


@dataclass(frozen=True)
class Phase:
    """Videos that are made without a pause. No update can begin before their last verdict."""

    usage: Usage
    flops: float
    """The FLOPs that make the videos, or 0 if they could not be rehearsed."""


@dataclass(frozen=True)
class JudgeLoad:
    parameters: int
    weight_bytes: int
    phases: Sequence[Phase]
    hardware: Hardware

    @classmethod
    def of(cls, judge: JudgeSettings, phases: Sequence[Phase], hardware: Hardware) -> Self | None:
        """Return None unless the judge is served, has work, and its configuration can be read."""
        phases = [phase for phase in phases if phase.usage.requests]
        may_be_open = judge.model.count("/") == 1 or Path(judge.model).is_dir()
        if not (judge.kind == "hosted" and may_be_open and phases):
            return None
        try:
            from labinstruct.models.weightless import weight_bytes, weightless_judge  # needs torch

            network = weightless_judge(judge.model)
        except Exception:  # a service's names look like Hub ids, and a library may raise anything
            logger.debug(f"The size of the judge {judge.model} is unknown.", exc_info=True)
            return None
        return cls(network.num_parameters(), weight_bytes(network), phases, hardware)

    @property
    def prefill_rate(self) -> float:
        """Input tokens per second of one GPU."""
        return self.hardware.tflops * 1e12 / (FLOPS_PER_PARAMETER * self.parameters)

    @property
    def decoding_rate(self) -> float:
        """Output tokens per second of one GPU."""
        return REPLIES_PER_BATCH * BYTES_PER_SECOND / self.weight_bytes

    @property
    def gpu_hours(self) -> float:
        return sum(self._hours(phase.usage) for phase in self.phases)

    @property
    def busy_gpus(self) -> float | None:
        """The GPUs that the judge keeps busy in its hardest phase, if no other GPU ever waits."""
        if not all(phase.flops for phase in self.phases):
            return None
        ratios = (self._hours(each.usage) / self.hardware.hours(each.flops) for each in self.phases)
        return max(ratios) * self.hardware.gpus

    @property
    def gpus_per_copy(self) -> int:
        """A power of two, because the attention heads must divide evenly among the GPUs."""
        gpus = 1
        while self.weight_bytes > gpus * WEIGHTS_SHARE * self.hardware.gpu_memory * 1e9:
            gpus *= 2
        return gpus

    @property
    def gpus(self) -> int | None:
        if self.busy_gpus is None:
            return None
        return math.ceil(self.busy_gpus / self.gpus_per_copy) * self.gpus_per_copy

    def to_json(self) -> dict[str, Any]:
        return {
            "gpus": self.gpus,
            "busy_gpus": self.busy_gpus,
            "gpus_per_copy": self.gpus_per_copy,
            "gpu_hours": self.gpu_hours,
            "parameters": self.parameters,
            "prefill_tokens_per_second": self.prefill_rate,
            "decoding_tokens_per_second": self.decoding_rate,
        }

    def __str__(self) -> str:
        sentences = [
            f"Serving the judge ({self.parameters / 1e9:,.1f} billion parameters) takes an "
            f"estimated {self.gpu_hours:,.1f} GPU hours, at an assumed {self.prefill_rate:,.0f} "
            f"tokens a second in prefill and {self.decoding_rate:,.0f} in decoding."
        ]
        if self.gpus is None:
            sentences.append("Without a rehearsal, the number of GPUs that it needs is unknown.")
        else:
            sentences.append(
                f"It needs {self.gpus:,} GPU{'s' if self.gpus > 1 else ''} of its own to keep up "
                f"with the videos, and would keep {self.busy_gpus:,.2f} busy."
            )
        if self.gpus_per_copy > 1:
            sentences.append(f"One copy of it takes {self.gpus_per_copy} GPUs.")
        return " ".join(sentences)

    def _hours(self, usage: Usage) -> float:
        prefill = usage.input_tokens / self.prefill_rate
        return (prefill + usage.output_tokens / self.decoding_rate) / 3600
