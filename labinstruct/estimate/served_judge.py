"""Estimate the hours of a judge that runs on the user's own GPUs."""

import logging
from pathlib import Path

from labinstruct.estimate import Printout
from labinstruct.estimate.compute_cost import Hardware
from labinstruct.estimate.judge_cost import JudgeCost

logger = logging.getLogger(__name__)

# In prefill, a parameter takes 2 FLOPs a token. The third is for attention and the image encoder.
FLOPS_PER_PARAMETER = 3
# In decoding, a GPU reads all weights once for each token of a batch of replies.
BYTES_PER_SECOND = 2e12  # 60 % of an H100's bandwidth
REPLIES_PER_BATCH = 16
UNKNOWN = Printout({"served_judge": None})


def describe_serving(cost: JudgeCost, hardware: Hardware) -> Printout:
    """Say nothing unless the judge is served, has work, and its configuration can be read."""
    judge, usage = cost.judge, cost.usage
    may_be_open = judge.model.count("/") == 1 or Path(judge.model).is_dir()
    if not (judge.kind == "hosted" and may_be_open and judge.gpus and usage.requests):
        return UNKNOWN
    try:
        from labinstruct.estimate.weightless import weight_bytes, weightless_judge  # needs torch

        network = weightless_judge(judge.model)
    except Exception:  # a service's names look like Hub ids, and a library may raise anything
        logger.debug(f"The size of the judge {judge.model} is unknown.", exc_info=True)
        return UNKNOWN
    parameters = network.num_parameters()
    prefill = hardware.tflops * 1e12 / (FLOPS_PER_PARAMETER * parameters)
    decoding = REPLIES_PER_BATCH * BYTES_PER_SECOND / weight_bytes(network)
    gpu_hours = (usage.input_tokens / prefill + usage.output_tokens / decoding) / 3600
    figures = {
        "hours": gpu_hours / judge.gpus,
        "gpu_hours": gpu_hours,
        "parameters": parameters,
        "prefill_tokens_per_second": prefill,
        "decoding_tokens_per_second": decoding,
    }
    line = (
        f"Serving the judge takes about {figures['hours']:,.1f} hours with judge.gpus = "
        f"{judge.gpus}. This assumes that one GPU reads {prefill:,.0f} tokens a second, and "
        f"writes {decoding:,.0f}."
    )
    return Printout({"served_judge": figures}, [line])
