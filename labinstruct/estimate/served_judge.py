"""Estimate the hours of judges and planners on the user's own GPUs, and the wait for them."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from labinstruct.estimate import Printout
from labinstruct.estimate.compute_cost import ComputeCost, Hardware, Overlap
from labinstruct.estimate.judge_cost import PLANS, JudgeCost
from labinstruct.llm.usage import Usage
from labinstruct.reward.judges.settings import JudgeSettings

logger = logging.getLogger(__name__)

# In prefill, a parameter takes 2 FLOPs a token. The third is for attention and the image encoder.
FLOPS_PER_PARAMETER = 3
# In decoding, a GPU reads all weights once for each token of a batch of replies.
BYTES_PER_SECOND = 2e12  # 60 % of an H100's bandwidth
REPLIES_PER_BATCH = 16


@dataclass(frozen=True)
class Speed:
    """The rates are those of one GPU."""

    parameters: int
    prefill_tokens_per_second: float
    decoding_tokens_per_second: float

    def gpu_hours(self, usage: Usage) -> float:
        reading = usage.input_tokens / self.prefill_tokens_per_second
        return (reading + usage.output_tokens / self.decoding_tokens_per_second) / 3600

    def waiting_hours(self, usage: Usage, gpus: int, overlap: Overlap | None) -> float:
        """Return how long the video model's GPUs stand idle for these requests."""
        hours = self.gpu_hours(usage) / gpus
        if not (overlap and usage.requests):
            return hours
        last_batches = hours * overlap.waits * REPLIES_PER_BATCH / usage.requests
        return min(hours, max(0, hours - overlap.hours) + last_batches)


def describe_hours(
    costs: Mapping[str, JudgeCost], compute: ComputeCost | None, hardware: Hardware
) -> Printout:
    """`costs` are by the recipe's table. The plans count as the planner's, whoever pays."""
    printout, waiting, unknown = Printout({"served_judge": None}), 0.0, []
    for table, cost in costs.items():
        parts = [part for part in cost.parts if (part, table) != (PLANS, "judge")]
        usage, name, gpus = cost.usage_of(*parts), f"the {table.replace('_', ' ')}", cost.judge.gpus
        if not (speed := _speed_of(cost.judge, hardware) if usage.requests else None):
            unknown += [name] if usage.requests else []
            continue
        overlaps = compute.overlaps if compute and table == "judge" else {}
        waiting += sum(speed.waiting_hours(cost.parts[p], gpus, overlaps.get(p)) for p in parts)
        figures = {"hours": speed.gpu_hours(usage) / gpus, "gpu_hours": speed.gpu_hours(usage)}
        line = (
            f"Serving {name} takes about {figures['hours']:,.1f} hours on {gpus} GPU(s). This "
            f"assumes that one GPU reads {speed.prefill_tokens_per_second:,.0f} tokens a second, "
            f"and writes {speed.decoding_tokens_per_second:,.0f}."
        )
        printout += Printout({f"served_{table}": figures | asdict(speed)}, [line])
    if not compute:
        return printout + Printout({"total_hours": None})
    total = compute.wall_hours + waiting
    line = f"In all: about {total:,.1f} hours"
    if waiting:
        line += f", in {waiting:,.1f} of which the GPUs wait for verdicts or plans"
    if unknown:
        line += f". This leaves out the wait for {' and '.join(unknown)}, whose speed is unknown"
    return printout + Printout({"total_hours": total}, [f"{line}."])


def _speed_of(judge: JudgeSettings, hardware: Hardware) -> Speed | None:
    """It is known only if the model is served on GPUs, and its configuration can be read."""
    may_be_open = judge.model.count("/") == 1 or Path(judge.model).is_dir()
    if not (judge.kind == "hosted" and may_be_open and judge.gpus):
        return None
    try:
        from labinstruct.estimate.weightless import weight_bytes, weightless_judge  # needs torch

        network = weightless_judge(judge.model)
    except Exception:  # a service's names look like Hub ids, and a library may raise anything
        logger.debug(f"The size of the judge {judge.model} is unknown.", exc_info=True)
        return None
    parameters = network.num_parameters()
    replies = min(REPLIES_PER_BATCH, judge.concurrency * hardware.gpus)
    prefill = hardware.tflops * 1e12 / (FLOPS_PER_PARAMETER * parameters)
    return Speed(parameters, prefill, replies * BYTES_PER_SECOND / weight_bytes(network))
