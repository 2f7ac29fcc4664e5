"""Run any trainer's module, and log its work on a Wan model, one JSON line for each event.

python benchmarks/metered.py LOG MODULE ARGUMENT...

It imports nothing of labinstruct, so it also runs in another trainer's environment.
"""

import json
import runpy
import sys
import time
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any, TextIO

from diffusers import AutoencoderKLWan, WanImageToVideoPipeline, WanTransformer3DModel


def meter(log: TextIO) -> None:
    def note(kind: str, batch: Any) -> None:
        clocks = {"seconds": time.perf_counter(), "cpu_seconds": time.process_time()}
        print(json.dumps({"kind": kind, "videos": len(batch), **clocks}), file=log, flush=True)

    def counted(method: Callable[..., Any], kind: str) -> Callable[..., Any]:
        @wraps(method)
        def call(*arguments: Any, **keywords: Any) -> Any:
            output = method(*arguments, **keywords)
            note(kind, output[0])
            if output[0].requires_grad:
                output[0].register_hook(lambda gradient: note("backward", gradient))
            return output

        return call

    WanTransformer3DModel.forward = counted(WanTransformer3DModel.forward, "forward")
    AutoencoderKLWan.decode = counted(AutoencoderKLWan.decode, "rollout")
    WanImageToVideoPipeline.__call__ = counted(WanImageToVideoPipeline.__call__, "evaluation")


if __name__ == "__main__":
    _, path, *sys.argv = sys.argv
    with Path(path).open("w") as file:
        meter(file)
        runpy.run_module(sys.argv[0], run_name="__main__")
