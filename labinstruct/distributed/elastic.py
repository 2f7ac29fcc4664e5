"""torchrun, but it ends with the workers' exit status and without a traceback of its own."""

import logging
import sys
from collections.abc import Sequence

from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.run import parse_args, run

BAD_INPUT = 2


def main(arguments: Sequence[str]) -> int:
    if "--debug" not in arguments:
        logging.disable(logging.ERROR)  # a worker that fails gives its own message
    try:
        run(parse_args(arguments))
    except SignalException as stop:
        return 128 + stop.sigval
    except ChildFailedError as error:
        for rank, failure in error.failures.items():
            if failure.exitcode < 0 and failure.signal_name() != "SIGTERM":
                print(
                    f"labinstruct: the process of rank {rank} was ended by "
                    f"{failure.signal_name()}, as happens when the host's memory runs out. "
                    "The same command goes on from here.",
                    file=sys.stderr,
                )
        return BAD_INPUT if any(f.exitcode == BAD_INPUT for f in error.failures.values()) else 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
