"""A simulated lab, small enough to learn on a CPU. Its figures are not benchmark results."""

from labinstruct.sim.judge import SimJudge

__all__ = ["SimJudge"]
