"""A fake accelerator: torch's meta device, with a GPU's rules and a count of FLOPs and bytes.

Meta tensors have shapes and no values, but control flow depends on schedules, masks and indices.
So a small tensor that depends on no weight also has its values computed on the CPU. If the code
reads an unknown value, it gets 0, or true for a boolean. An unknown index raises NeedsValues.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from labinstruct.estimate.layouts import (
    from_layout,
    layout_of,
    map_tensors,
    signature,
    tensors_in,
)

aten = torch.ops.aten

DEVICE = torch.device("meta")
CPU = torch.device("cpu")
MAX_KNOWN_ELEMENTS = 2**18
MAX_ELEMENTS_TO_HOST = 2**22
IN_PLACE = object()
TRANSFERS = {aten._to_copy, aten.copy_}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# A CPU accepts mixed dtypes in these operations, and a GPU does not.
NORMS = {aten.native_layer_norm, aten.native_group_norm}

# Working out a result's shape is slow, and models repeat the same few operations.
_results: dict[Any, tuple[Any, int]] = {}


class NeedsValues(Exception):
    """The control flow depends on what the weights compute, as in a mixture of experts."""


class CopiedToHost(BaseException):
    """A video is being copied to the host, where it would take real memory, so the pass ends here.

    This is not an error. It is a BaseException, so that a pipeline does not catch and log it.
    """


@dataclass
class Work:
    flops: float = 0
    peak_bytes: int = 0
    """The peak memory above what was allocated when the work began."""


class FakeAccelerator(TorchDispatchMode):
    """Use this as a context manager. It counts only the tensors that are made in its context."""

    def __init__(self) -> None:
        super().__init__()
        self.flops: float = 0
        self.live_bytes = 0
        self.peak_bytes = 0
        self._storages: dict[int, Any] = {}
        self._values: dict[int, torch.UntypedStorage] = {}
        self._patches = ExitStack()

    def __enter__(self) -> Self:
        self._patches.enter_context(_as_on_a_gpu())
        return super().__enter__()  # type: ignore[no-any-return]

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._patches.close()

    @contextmanager
    def work(self) -> Iterator[Work]:
        """Count the work in this context. The yielded object is filled in when the context ends."""
        work, flops_before, held = Work(), self.flops, self.live_bytes
        earlier_peak, self.peak_bytes = self.peak_bytes, held
        try:
            yield work
        finally:
            work.flops, work.peak_bytes = self.flops - flops_before, self.peak_bytes - held
            self.peak_bytes = max(earlier_peak, self.peak_bytes)

    def repeat(self, work: Work) -> None:
        """Count earlier work again, without doing it."""
        self.flops += work.flops
        self.peak_bytes = max(self.peak_bytes, self.live_bytes + work.peak_bytes)

    @contextmanager
    def holding(self, size: int) -> Iterator[None]:
        """Count this many more bytes in this context, or while the decorated function runs."""
        self.live_bytes += size
        try:
            yield
        finally:
            self.live_bytes -= size

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.is_view:
            return op(*args, **kwargs)
        inputs = tensors_in([*args, *kwargs.values()])
        target = kwargs.get("device")
        if target != DEVICE and not any(tensor.is_meta for tensor in inputs):
            return op(*args, **kwargs)
        _enforce_gpu_rules(op, inputs, args, kwargs)

        known = all(map(self._is_known, inputs))
        to_host = target == CPU or (op is aten.copy_.default and not args[0].is_meta)
        if to_host or _has_tag(op, "data_dependent_output"):
            return self._on_cpu(op, args, kwargs)
        if _has_tag(op, "dynamic_output_shape"):
            if known:
                return map_tensors(self._upload, self._on_cpu(op, args, kwargs))
            if op is not aten.index.Tensor:
                raise NeedsValues(f"{op} depends on values that the weights decide")
            args = (args[0], self._without_masks(args[1]))

        result = self._on_meta(op, args, kwargs)
        outputs = tensors_in(result)
        for output in outputs:
            self._count(output)
        if known and all(output.numel() <= MAX_KNOWN_ELEMENTS for output in outputs):
            values = self._on_cpu(op, args, kwargs)
            if not op._schema.is_mutable:
                for output, value in zip(outputs, tensors_in(values), strict=True):
                    self._remember(output, value)
        elif op._schema.is_mutable:
            for changed in tensors_in(args[0]):
                self._values.pop(id(changed.untyped_storage()), None)
        return result

    def _on_meta(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        key = (op, signature(args), signature(kwargs), torch.get_default_dtype())
        if earlier := _results.get(key):
            layout, flops = earlier
            result = args[0] if layout is IN_PLACE else from_layout(layout)
        else:
            result = op(*args, **kwargs)
            formula = flop_registry.get(op.overloadpacket)
            flops = formula(*args, **kwargs, out_val=result) if formula else 0
            given = {id(tensor.untyped_storage()) for tensor in tensors_in(args)}
            aliases = any(id(t.untyped_storage()) in given for t in tensors_in(result))
            if args and result is args[0] and not _has_tag(op, "inplace_view"):
                _results[key] = IN_PLACE, flops
            elif not aliases and not op._schema.is_mutable:
                _results[key] = layout_of(result), flops
        self.flops += flops
        return result

    def _on_cpu(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        options = {name: map_tensors(self._value_of, each) for name, each in kwargs.items()}
        if "device" in options:
            options["device"] = CPU
        return op(*map_tensors(self._value_of, args), **options)

    def _is_known(self, tensor: Tensor) -> bool:
        if tensor.is_meta:
            return id(tensor.untyped_storage()) in self._values
        return not isinstance(tensor, torch.nn.Parameter)  # it loses its values as it is moved

    def _value_of(self, tensor: Tensor) -> Tensor:
        if not tensor.is_meta:
            return tensor
        if (storage := self._values.get(id(tensor.untyped_storage()))) is not None:
            view = torch.empty(0, dtype=tensor.dtype)
            return view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
        if tensor.numel() > MAX_ELEMENTS_TO_HOST:
            raise CopiedToHost
        if not (tensor.is_floating_point() or tensor.dtype in (torch.bool, torch.uint8)):
            raise NeedsValues("an index depends on values that the weights decide")
        return torch.full(tensor.shape, tensor.dtype == torch.bool, dtype=tensor.dtype)

    def _without_masks(self, indices: list[Tensor | None]) -> list[Tensor | None]:
        """Replace boolean masks by integer indices. An unknown mask selects everything."""
        plain: list[Tensor | None] = []
        for index in indices:
            if index is None or index.dtype != torch.bool:
                plain.append(index)
                continue
            count = int(self._value_of(index).sum()) if self._is_known(index) else index.numel()
            plain += [torch.empty(count, dtype=torch.long, device=DEVICE)] * index.ndim
        return plain

    def _upload(self, value: Tensor) -> Tensor:
        tensor = torch.empty_like(value, device=DEVICE)
        self._count(tensor)
        self._remember(tensor, value)
        return tensor

    def _remember(self, tensor: Tensor, value: Tensor) -> None:
        storage = tensor.untyped_storage()
        if id(storage) not in self._values:
            self._values[id(storage)] = torch.UntypedStorage(storage.nbytes())
            self._value_of(tensor).copy_(value)

    def _count(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if (key := id(storage)) in self._storages or not tensor.is_meta:
            return
        if tensor.dtype == torch.float8_e4m3fn:
            return  # a stored weight, which diffusers makes again after each use
        size = storage.nbytes()

        def free(_: object) -> None:
            self.live_bytes -= size
            self._values.pop(key, None)
            del self._storages[key]

        self._storages[key] = weakref.ref(storage, free)
        self.live_bytes += size
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)


@cache
def _has_tag(op: Any, name: str) -> bool:
    return getattr(torch.Tag, name) in op.tags


def _enforce_gpu_rules(op: Any, inputs: list[Tensor], args: Any, kwargs: dict[str, Any]) -> None:
    """Raise the errors that a GPU would raise, and that the meta device lets pass."""
    kind = op.overloadpacket
    if kind in INDEXING:  # indices may lie on the host
        inputs = tensors_in((args[0], args[2:]))
    if kind not in TRANSFERS and any(not t.is_meta and t.ndim for t in inputs):
        raise RuntimeError(f"{op} got tensors on both the accelerator and the CPU.")
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{op} draws on the accelerator from a generator of the CPU.")
    if kind in NORMS or kind in flop_registry:
        operands = [tensor for tensor in inputs if tensor.is_floating_point()]
        if "backward" not in op.name() and len(dtypes := {t.dtype for t in operands}) > 1:
            raise RuntimeError(f"{op} got tensors of different precisions: {dtypes}.")


@contextmanager
def _as_on_a_gpu() -> Iterator[None]:
    """Patch the functions that treat the meta device differently before they dispatch."""
    attention, linear = functional.scaled_dot_product_attention, functional.linear
    start_autocast = torch.autocast.__init__
    # The first device context caches torch's tensor constructors. If it cached the patched ones,
    # transformers would leave buffers uninitialised in every model that is loaded later.
    with CPU:
        torch.empty(0)

    def fused_attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0,
        is_causal: bool = False,
        **options: Any,
    ) -> Any:
        """Use a fused kernel, because the meta device would allocate all attention scores."""
        if not query.is_meta:
            return attention(query, key, value, attn_mask, dropout_p, is_causal, **options)
        query, key, value = _autocast(query, key, value)
        if attn_mask is not None:
            bias = torch.zeros_like(attn_mask, dtype=query.dtype)
            attn_mask = bias.expand(*query.shape[:-1], key.shape[-2])
        kernel = aten._scaled_dot_product_efficient_attention
        return kernel(query, key, value, attn_mask, True, dropout_p, is_causal)[0]

    def autocast(self: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
        """The meta device has no autocast, so set the CPU's instead, which `_autocast` reads."""
        start_autocast(self, "cpu" if device_type == "meta" else device_type, *args, **kwargs)

    def keeping_values(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """Create the tensor on the CPU first. On the meta device, it would lose its values."""

        def made(data: Any, dtype: Any = None, device: Any = None, **options: Any) -> Tensor:
            if isinstance(data, Tensor) or device is None:
                return make(data, dtype=dtype, device=device, **options)
            return make(map_tensors(Tensor.cpu, data), dtype=dtype, **options).to(device)

        return made

    replacements = [
        (functional, "scaled_dot_product_attention", fused_attention),
        (functional, "linear", lambda *operands: linear(*_autocast(*operands))),
        (torch.autocast, "__init__", autocast),
        (torch, "tensor", keeping_values(torch.tensor)),
        (torch, "as_tensor", keeping_values(torch.as_tensor)),
    ]
    with ExitStack() as restoring:
        for owner, name, replacement in replacements:
            restoring.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, replacement)
        yield


def _autocast(*operands: Any) -> Any:
    if not torch.is_autocast_enabled("cpu"):
        return operands
    return map_tensors(lambda tensor: tensor.to(torch.get_autocast_dtype("cpu")), operands)
