"""What the router reads: pooled maps from its own frozen copy of the network, which fine-tuning cannot reach."""

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from anyangle._checks import listing
from anyangle._engine.run import joined
from anyangle._hosts import takes_any_layout
from anyangle._onednn import PackedFilters
from anyangle._route.borrowed import Borrowed
from anyangle._route.precision import FullPrecision
from anyangle._structure import is_in_head
from anyangle._tensors import Pair, in_fast_layout, is_traced
from anyangle._values.inputs import Inputs
from anyangle._values.layouts import MAP
from anyangle._views.grids import size_of

DEPTHS = 2
"""Earlier maps add cost to the fit and nothing to its accuracy."""

_pooled: ContextVar[list[Tensor]] = ContextVar("pooled")


class _Read(Exception):
    """Leaves the host's code after the last tap."""


def choose_taps(network: nn.Module, image: Inputs) -> list[str]:
    """The modules that end the deepest stages, in the order in which they run."""
    outputs: list[tuple[str, Pair]] = []

    def note(name: str, module: nn.Module, args: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.ndim == 4:
            outputs.append((name, size_of(output)))

    modules = {name: module for name, module in network.named_modules() if name and not is_in_head(name)}
    with contextlib.ExitStack() as hooks:
        for name, module in modules.items():
            hooks.enter_context(module.register_forward_hook(functools.partial(note, name)))
        image.with_tensors(torch.clone).call(network)
    # A Siamese network starts over for its second image.
    names = [name for name, _ in outputs]
    stem = next((name for name in names if isinstance(modules[name], nn.Conv2d)), None)
    outputs = outputs[: [*(place for place, name in enumerate(names) if name == stem), None, None][1]]
    calls = Counter(name for name, _ in outputs)
    outputs = [(name, size) for name, size in outputs if calls[name] == 1]
    # Going by convolutions leaves out channels-last tensors, and going by area leaves out gates.
    sizes = {size for name, size in outputs if isinstance(modules[name], nn.Conv2d) and math.prod(size) > 1}
    taps = {
        min((name for name, size in reversed(outputs) if size == wanted), key=lambda name: name.count("."))
        for wanted in sorted(sizes, key=math.prod)[:DEPTHS]
    }
    if not taps:
        raise ValueError(f"The router found no feature map to read in this {type(network).__name__}.")
    return [name for name, _ in outputs if name in taps]


class Reader(nn.Module):
    """It takes over the network that it is given."""

    def __init__(self, network: nn.Module, taps: Sequence[str]) -> None:
        super().__init__()
        self.network, self.taps = network, list(taps)
        self.takes_any_layout = takes_any_layout(network.network if isinstance(network, Borrowed) else network)
        self.filters = PackedFilters()
        for name in taps:
            network.get_submodule(name).register_forward_hook(functools.partial(_tap, len(taps)))

    def forward(self, views: Sequence[Inputs]) -> Tensor:
        """The features of each image of each view, which all have one shape."""
        first = views[0]
        if first.is_whole and len(views) > 1:
            return torch.cat([self([view]) for view in views])
        batch = joined([{key: view.leaves[key] for key in (*first.maps, *first.tables)} for view in views])
        if first.maps[first.key] == MAP:
            batch[first.key] = in_fast_layout(batch[first.key], self.takes_any_layout)
        inputs, token = first.changed(batch), _pooled.set([])
        try:
            packed = self.filters.in_use(inputs.images) if self.takes_any_layout else contextlib.nullcontext()
            with packed if inputs.images.is_cpu or is_traced() else FullPrecision(), contextlib.suppress(_Read):
                inputs.call(self.network)
            features = torch.cat(_pooled.get(), 1)
        finally:
            _pooled.reset(token)
        if features.shape[0] == inputs.count:
            return features
        if inputs.count == 1:
            return features.mean(0, keepdim=True)
        # The network has put frames or pairs into its batch, in an order of its own.
        return torch.cat([self([view.rows(slice(row, row + 1))]) for view in views for row in range(view.count)])

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self.filters = PackedFilters()
        return super()._apply(*args, **kwargs)

    def _slots(self) -> Iterator[tuple[str, dict[str, Any], str]]:
        for prefix, module in self.network.named_modules():
            for store in (module._parameters, module._buffers):
                for name, tensor in list(store.items()):
                    if tensor is not None:
                        yield f"{prefix}.{name}" if prefix else name, store, name

    def tensors(self) -> dict[str, Tensor]:
        """Filters come in bfloat16, which halves their share of a checkpoint."""
        tensors = {key: store[name].detach() for key, store, name in self._slots()}
        return {
            key: tensor.to(_stored_dtype(tensor), memory_format=torch.contiguous_format, copy=True)
            for key, tensor in tensors.items()
        }

    def keep_only(self, tensors: Mapping[str, Tensor], device: torch.device) -> None:
        """Take these values, and drop every other weight."""
        self.filters = PackedFilters()
        slots = {key: (store, name) for key, store, name in self._slots()}
        shapes = {key: store[name].shape for key, (store, name) in slots.items()}
        if wrong := [key for key, tensor in tensors.items() if shapes.get(key) != tensor.shape]:
            raise RuntimeError(f"The checkpoint's router was fitted to another network: see {listing(wrong)}.")
        for key, (store, name) in slots.items():
            if key not in tensors:
                store[name] = None
                continue
            value = tensors[key].to(device, store[name].dtype, copy=True)
            if value.ndim == 4 and self.takes_any_layout:
                value = in_fast_layout(value)
            is_parameter = isinstance(store[name], nn.Parameter)
            store[name] = nn.Parameter(value, requires_grad=False) if is_parameter else value

    def drop_unused(self, image: Inputs) -> None:
        """It also rounds the filters as a checkpoint will, so that a saved router is the one that was fitted."""
        self.filters = PackedFilters()  # A packed filter would hide the use of its weight.
        with _Usage() as usage:
            self([image])
        used = {key for key, store, name in self._slots() if id(store[name]) in usage.ids}
        self.keep_only({key: tensor for key, tensor in self.tensors().items() if key in used}, image.images.device)


def _stored_dtype(tensor: Tensor) -> torch.dtype:
    return torch.bfloat16 if tensor.ndim > 1 and tensor.is_floating_point() else tensor.dtype


def _tap(count: int, module: nn.Module, args: Any, maps: Tensor) -> None:
    pooled = _pooled.get()
    pooled.append(maps.mean((2, 3)))
    if len(pooled) == count:
        raise _Read


class _Usage(TorchFunctionMode):
    """Notes every tensor that is used. Hosts use some layers' weights without calling the layers."""

    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self.ids.update(map(id, tree_leaves((args, kwargs))))
        return func(*args, **(kwargs or {}))
