"""The generator of a local model, which calls its diffusers pipeline."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Self

from labinstruct.caveats import Caveat
from labinstruct.data.task import Task
from labinstruct.distributed.world import ALONE, World
from labinstruct.files import digest
from labinstruct.models.adapter_files import adapter_fingerprint
from labinstruct.models.base import Family, GenerationFailed, VideoRequest, VideoResult
from labinstruct.models.frozen_lora import FrozenLora, require_base_of
from labinstruct.models.host_memory import (
    device_for,
    dtype_name,
    require_room,
    share_converted_weights,
    turn_to_load,
)
from labinstruct.models.loading import load_family
from labinstruct.models.placement import place
from labinstruct.models.registry import Model
from labinstruct.models.saved_lora import load_adapter
from labinstruct.models.settings import PLAIN, GenerationParams, GenerationSettings, LoadingSettings
from labinstruct.models.speed import store_in_float8
from labinstruct.models.whole_inputs import require_whole
from labinstruct.video.clip import Clip


@dataclass(frozen=True)
class PipelineGenerator:
    model: Model
    settings: GenerationSettings
    adapter: str | None
    """The adapter's fingerprint, or None for the base model."""
    family: Callable[[], Family]
    """Returns the loaded model. It is not called until a video is needed."""
    loading: LoadingSettings = PLAIN

    @classmethod
    def open(
        cls,
        model: Model,
        settings: GenerationSettings,
        lora: Path | None,
        loading: LoadingSettings = PLAIN,
        world: World = ALONE,
    ) -> Self:
        model.require_packages(loading)
        if frozen := FrozenLora.find(loading.frozen_lora):
            loading = frozen.named_in(loading)
        if lora:
            require_base_of(lora, frozen, "--frozen-lora")
        world.enable_sharding(loading.shard)
        if world.is_sharded:  # a launcher may ask for sharding too
            loading.require_shardable()

        @cache
        def family() -> Family:
            device = device_for(loading)
            with turn_to_load():
                loaded = load_family(model, device, loading.dtype, loading)
                if lora:
                    load_adapter(loaded, lora, model.renames_loras)
                store_in_float8(loaded, loading)
                for transformer in loaded.transformers.values():
                    world.shard(transformer, loaded.block_classes)
                share_converted_weights(loaded, model, device, loading)
                place(loaded, model.spec, device, loading)
            return loaded

        return cls(model, settings, adapter_fingerprint(lora) if lora else None, family, loading)

    @cached_property
    def _frozen_lora(self) -> FrozenLora | None:
        return FrozenLora.find(self.loading.frozen_lora)

    @cached_property
    def _dtype(self) -> str:
        return dtype_name(self.model, self.loading)

    def provenance(self, task: Task) -> dict[str, Any]:
        has_lora = bool(self.adapter or self._frozen_lora)
        return {
            "model": self.model.name,
            "revision": self.model.revision,
            "model_content": self.model.content,
            "dtype": self._dtype,
            "adapter": self.adapter,
            "instruction": task.instruction,
            "first_frame": digest(task.first_frame.read_bytes()),
            **self.params(task).model_dump(exclude=set(self.model.spec.unused)),
            # What is null is no part of the system, so results show only what is in use.
            "frozen_lora": self._frozen_lora and self._frozen_lora.fingerprint,
            "renames_loras": (has_lora and self.model.renames_loras) or None,
            "vae_tiling": self.loading.vae_tiling or None,
            "float8_weights": self.loading.float8_weights or None,
            "quantised_attention": self.loading.quantised_attention,
            "safety_checker": self.model.is_checked(self.loading) or None,
            "same_area_families": list(self.model.same_area_families),
            "cuts_inputs": self.model.cuts_inputs or None,
            "family": None if self.model.is_built_in else self.model.family,
            "family_code": self.model.family_code or None,
        }

    def params(self, task: Task) -> GenerationParams:
        return self.model.params(task, self.settings)

    def caveats(self, tasks: Sequence[Task]) -> list[Caveat]:
        return self.model.caveats(tasks, self.settings) + self.loading.caveats()

    def require_whole(self, tasks: Sequence[Task]) -> None:
        require_whole(self.model, tasks, self.settings)

    def require_room(self) -> None:
        require_room(self.model, self.loading.dtype, self.loading)

    def refusal(self, task: Task) -> GenerationFailed | None:
        family, params = self.family(), self.params(task)
        try:
            family.flow(task, params, family.encode(task, params))
        except GenerationFailed as refusal:
            return refusal
        return None

    def generate_all(self, requests: Iterable[VideoRequest]) -> Iterator[VideoResult]:
        self.family()  # before the first request, from which on sharded ranks wait for each other
        for request in requests:
            try:
                yield request, self.generate(request.task, request.seed)
            except GenerationFailed as failure:
                yield request, failure

    def generate(self, task: Task, seed: int) -> Clip:
        return self.family().generate(task, self.params(task), seed)
