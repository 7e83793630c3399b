"""The mixin that keeps a model's router.

The router is no submodule: optimisers, `train()`, and hosts that run their children in turn must not meet it.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from anyangle._copies import plain_copy
from anyangle._grafts import Graft
from anyangle._recipes import Route
from anyangle._route.borrowed import Borrowed
from anyangle._route.router import Router
from anyangle._tensors import device_of

ROUTER_PREFIX = "anyangle_router."


class HoldsRouter(Graft):
    _anyangle_route: Route
    _anyangle_router: Router | None

    @staticmethod
    def attach(module: Any, settings: Route) -> None:
        vars(module).update(_anyangle_route=settings, _anyangle_router=None)

    @staticmethod
    def detach(module: Any) -> None:
        del module._anyangle_route, module._anyangle_router

    def routed_network(self) -> nn.Module:
        """The part that takes images as one tensor."""
        return self

    def routed_images(self, batches: Iterable[Any]) -> Iterable[Any]:
        """The model's own inputs, as that part takes them."""
        return batches

    def operations_on(self, batch: Any) -> int | None:
        """For one image of the model's own batch, if the router's cost counts against more than that part."""
        return None

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if tensors := router_tensors(state_dict, prefix):
            set_router(self, load_router(self.routed_network(), self._anyangle_route, tensors))
            for key in tensors:
                del state_dict[prefix + ROUTER_PREFIX + key]
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state = super().state_dict(*args, **kwargs)
        # Last, since averaging tools pair two models' tensors by their order, and one may be uncalibrated.
        if self._anyangle_router is not None:
            prefix = kwargs.get("prefix", "") + ROUTER_PREFIX
            state.update({prefix + key: tensor for key, tensor in self._anyangle_router.to_tensors().items()})
        return state

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        if self._anyangle_router is not None:
            self._anyangle_router.to(fn(self._anyangle_router.weight.new_empty(0)).device)  # It stays in float32.
        return super()._apply(fn, *args, **kwargs)


def has_router(holder: HoldsRouter) -> bool:
    return holder._anyangle_router is not None


def router_of(holder: Any) -> Router:
    if getattr(holder, "_is_replica", False):
        raise RuntimeError("DataParallel leaves the router on one device. Use DistributedDataParallel, or FME.")
    if holder._anyangle_router is None:
        raise RuntimeError(
            "The router is not fitted yet. Call calibrate(model, batches) with a few hundred upright images, "
            "or load a checkpoint that was saved after that."
        )
    return holder._anyangle_router


def summarise_router(holder: HoldsRouter) -> str:
    if holder._anyangle_router is None:
        return "not fitted: call calibrate"
    settings = holder._anyangle_router.settings
    return (
        f"finds the turn of {settings.held_out_accuracy:.0%} of held-out images, from {settings.side} px views, "
        f"for {settings.held_out_cost:.2f}× the arithmetic in all"
    )


def set_router(holder: nn.Module, router: Router | None) -> None:
    vars(holder)["_anyangle_router"] = router


def router_tensors(state_dict: Mapping[str, Tensor], prefix: str = "") -> dict[str, Tensor]:
    start = prefix + ROUTER_PREFIX
    return {key.removeprefix(start): tensor for key, tensor in state_dict.items() if key.startswith(start)}


def load_router(network: nn.Module, recipe: Route, tensors: Mapping[str, Tensor]) -> Router:
    device = device_of(itertools.chain(network.parameters(), network.buffers()))
    if recipe.router is None:
        reading: nn.Module = plain_copy(network)
    else:
        reading = Borrowed(
            recipe.router, len(tensors["network.mean"]) if "network.mean" in tensors else 3, is_pretrained=False
        )
    router = Router.from_tensors(tensors, reading, device_of(tensors.values()) if device.type == "meta" else device)
    if (router.settings.views, router.settings.cost, router.settings.borrowed) != (
        recipe.views,
        recipe.cost,
        recipe.router,
    ):
        raise RuntimeError(
            f"The checkpoint's router was fitted for views={router.settings.views!r} and "
            f"cost={router.settings.cost}, and the model has {recipe}."
        )
    return router
