"""A simulated lab that is small enough to train on a CPU. Its scores are not benchmark results."""

from labinstruct.sim.judge import SimJudge

__all__ = ["SimJudge"]
