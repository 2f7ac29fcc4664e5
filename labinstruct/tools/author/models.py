"""Open the models that `author` uses. They share one meter, and so one spending cap."""

from collections.abc import Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from labinstruct.reward.evaluator import Evaluator
from labinstruct.tools.author.drawing import Painter
from labinstruct.tools.author.settings import Endpoint
from labinstruct.tools.author.writer import Writer


@dataclass(frozen=True)
class Models:
    writer: Writer
    evaluator: Evaluator
    painter: Painter | None


@contextmanager
def open_models(settings: Endpoint, out: Path, attempts: int) -> Iterator[Models]:
    with settings.evaluator(settings.open(), out) as evaluator:
        meter = evaluator.meter
        painter = Painter(settings, out, meter) if settings.image else None
        yield Models(Writer(settings, out, meter, attempts), evaluator, painter)


@contextmanager
def thread_pool(size: int, models: Models | None) -> Iterator[ThreadPoolExecutor]:
    """When the block ends, requests in flight are finished, and no others are sent."""
    pool = ThreadPoolExecutor(size)
    try:
        yield pool
    finally:
        if models:
            models.evaluator.meter.stop(CancelledError())
        pool.shutdown(cancel_futures=True)
