"""The processes that a launcher such as torchrun has started, if any."""

import os

from labinstruct.errors import require_within
from labinstruct.eval.crew import Alone, Crew
from labinstruct.extras import require_extra
from labinstruct.liveness import MAX_HANG_TIMEOUT


def join_crew(hang_timeout: float) -> Crew:
    require_within("--hang-timeout", hang_timeout, 1, MAX_HANG_TIMEOUT)
    if os.environ.get("WORLD_SIZE", "1") == "1":
        return Alone()
    require_extra("train", "A job of several processes")
    from labinstruct.train.ranks import Ranks

    return Ranks.join(hang_timeout)
