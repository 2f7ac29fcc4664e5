"""From `--model` to a generator. Only a model that runs here brings in torch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from labinstruct.benchmark.task import Task
from labinstruct.errors import InputError
from labinstruct.extras import require_extra
from labinstruct.models.catalogue import Model
from labinstruct.models.generation import Generation, Shot
from labinstruct.models.generator import Delivery, Generator, Order, one_by_one, settings_caveats
from labinstruct.models.hosted.generator import HostedGenerator
from labinstruct.models.hosted.settings import Hosting
from labinstruct.models.hosted.vendors import VENDORS
from labinstruct.models.loading import Loading
from labinstruct.schema import Settings

if TYPE_CHECKING:
    from labinstruct.models.stock import StockGenerator


def open_generator(
    name: str, settings: Generation, lora: Path | None, loading: Loading, hosting: Hosting
) -> Generator:
    """Refuse what the model cannot do, before any weights load or any job is paid for."""
    if (short_name := name.casefold()) in VENDORS:
        if lora:
            raise InputError(f"--lora is {lora}, but {name} is hosted and takes no adapter.")
        _refuse_unused(loading, "--", f"{name} is hosted")
        return HostedGenerator.open(short_name, settings, hosting)

    _refuse_unused(hosting, "--hosted.", f"{name} is not {' or '.join(VENDORS)}")
    require_extra("train", "Generating videos")
    model = Model.find(name)
    settings = model.complete(settings)

    from labinstruct.models.stock import StockGenerator

    return LocalGenerator(StockGenerator.open(model, settings, lora, loading))


@dataclass(frozen=True)
class LocalGenerator:
    stock: "StockGenerator"

    def provenance(self, task: Task) -> dict[str, Any]:
        return self.stock.provenance(task)

    def shot(self, task: Task) -> Shot:
        return self.stock.model.shot(task, self.stock.settings)

    def caveats(self, tasks: Sequence[Task]) -> list[str]:
        model = self.stock.model
        caveats = settings_caveats(self.stock.settings, model.defaults)
        plain = sum(not task.instruction.startswith("{") for task in tasks)
        if plain and model.traits.family == "lingbot":
            caveats.append(
                f"LingBot Video expects JSON captions, and {plain} of {len(tasks)} instructions "
                "are plain text: not comparable with the paper, which rewrote them."
            )
        return caveats

    def deliver(self, orders: Sequence[Order]) -> Iterator[Delivery]:
        return one_by_one(self.stock, orders)


def _refuse_unused(settings: Settings, prefix: str, reason: str) -> None:
    if given := settings.model_dump(exclude_defaults=True):
        flags = ", ".join(prefix + key.replace("_", "-") for key in given)
        raise InputError(f"{flags} would have no effect, since {reason}. Leave it out.")
