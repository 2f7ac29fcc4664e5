"""The processes that a launcher such as torchrun has started, if any."""

import os

from labinstruct.eval.crew import Alone, Crew
from labinstruct.extras import require_extra


def join_crew() -> Crew:
    if os.environ.get("WORLD_SIZE", "1") == "1":
        return Alone()
    require_extra("train", "A job of several processes")
    from labinstruct.train.ranks import Ranks

    return Ranks()
