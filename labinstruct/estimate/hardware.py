"""The GPUs that a dry run plans for."""

import math

from pydantic import Field

from labinstruct.schema import Settings

GPUS_PER_NODE = 8


class Hardware(Settings):
    gpus: int = Field(1, ge=1, le=4096)
    """For a dry run: the number of GPUs that train or generate, without a served judge's. If
    GPUs are visible, the default is the number that the run would use."""
    gpu_memory: float = Field(80, gt=0)
    """For a dry run: the memory of one GPU, in GB."""
    tflops: float = Field(316, gt=0)
    """For a dry run: the TFLOP/s that one GPU achieves. The default is 40 % of an H100's peak."""

    def hours(self, flops: float) -> float:
        return flops / (self.tflops * 1e12) / 3600


def shards_among(gpus: int) -> int:
    """Weights are sharded within a node, and a dry run assumes as few nodes as possible."""
    nodes = math.ceil(gpus / GPUS_PER_NODE)
    return gpus // nodes
