"""What an adapter can say about its host. The answers here are for a user's own model, of which nothing is known."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from anyangle._grafts import Graft, host_class
from anyangle._hosts.detectors.base import Detectors
from anyangle._structure import Modules, is_a, is_plain_sequential, matches
from anyangle._tensors import Pair
from anyangle._views.grids import Lattice
from anyangle._views.sets import View

HOW_TO_OPEN = "anyangle converted this model. Open it with anyangle.from_pretrained(FOLDER)"
WRAPPER_KEY = "_anyangle_wrapper"
"""A wrapped detector's settings: the attribute, and the key in a saved folder's config."""


class Place(NamedTuple):
    """Where an ensemble sits. It covers the module `on` up to its end, or only up to a cut."""

    kind: str = "whole"
    """`"whole"`; `"features"`, which stops before the head's method; `"before"` or `"after"` the module `cut`;
    or `"stages"`, for one ensemble around each module that the recipe names."""
    cut: str = ""
    on: str = ""


WHOLE, FEATURES = Place(), Place("features")


class Methods(NamedTuple):
    """Of a host whose `forward` can be had in parts."""

    features: str
    head: str
    intermediates: str


class Host:
    classes: tuple[str, ...] = ()
    """The qualified names of its models' classes or their bases. No host is imported to match them."""
    packages: tuple[str, ...] = ()
    """Where the code of its own modules lies."""
    any_layout: tuple[str, ...] = ()
    """The packages whose modules run on channels-last tensors. Other code may `view` its maps."""
    names_its_heads = False
    """Whether a dropout that is not named like a part of a head is none."""
    global_pools: tuple[str, ...] = ()
    input_layouts: Mapping[str, str] = {}
    checkpointing_flag: str | None = None
    """The attribute with which its modules turn gradient checkpointing on."""

    def owns(self, module: nn.Module) -> bool:
        return is_a(module, self.classes)

    def is_stock(self, model: nn.Module) -> bool:
        """Whether neither the model's class nor any of its layers is the user's."""
        return matches(host_class(model).__module__, self.packages) and all(
            matches(type(module).__module__, (*self.packages, "torch.nn.*", "anyangle.*")) for module in model.modules()
        )

    def detectors(self, module: nn.Module) -> Detectors | None:
        """If the module is a whole detector: how it is called."""
        return None

    def detector_advice(self, module: nn.Module) -> str | None:
        """If the module is a whole detector: what works on it in place of `FME` and `Route`."""
        return None

    def backbones(self, model: nn.Module) -> list[str] | None:
        """The parts of a detector or segmenter that make up its backbone."""
        return None

    def gives_features(self, model: nn.Module) -> bool:
        """Whether a head reads the outputs next."""
        return False

    def align(self, model: nn.Module) -> str:
        """What `align="auto"` stands for."""
        return "none"

    def lattice(self, model: nn.Module, version: int) -> Lattice | None:
        """For `align="host"`, as that version of the checkpoint format has it."""
        return None

    def check_views(self, module: nn.Module, name: str, views: Sequence[View]) -> None:
        """Raise if one of the host's layers cannot run in an ensemble of these views."""

    def check_cut(self, model: nn.Module, is_stages: bool = False) -> None:
        """Raise if no ensemble can end inside the model."""

    def end(self, modules: Modules) -> Place | None:
        """Where the backbone ends, whatever its layers suggest."""
        return None

    def end_without_pool(self, modules: Modules) -> Place | None:
        """Where it ends if no global pool shows that."""
        return None

    def known_place(self, modules: Modules, suggested: Place | None) -> Place | None:
        """A place that is exact without a run. Only a stock model is asked."""
        return None

    def methods(self, model: nn.Module) -> Methods | None:
        return None

    def is_in_two_parts(self, model: nn.Module) -> bool:
        """Whether `forward` is the features' method and then the head's."""
        return False

    def is_chain(self, module: nn.Module) -> bool:
        """Whether its children run one after another, in the order of their registration."""
        return is_plain_sequential(module)

    def unchecked_stem(self, model: nn.Module) -> tuple[str, ...]:
        """The chain of layers that gradient checkpointing leaves out, though it has the largest maps."""
        return ()

    def layouts(self, model: nn.Module) -> Mapping[str, str]:
        """Of its outputs, in the notation of `parse_layouts`."""
        return {}

    def intermediate_layouts(self, model: nn.Module, arguments: Mapping[str, Any]) -> Mapping[str, str] | None:
        """Of what the method for intermediate maps gives for these arguments, if that differs."""
        return None

    def prefix_tokens(self, model: nn.Module) -> int | None:
        """How many tokens have no place on the image."""
        return None

    def has_tokens(self, model: nn.Module, has_pool: bool) -> bool:
        return False

    def input_size(self, model: nn.Module) -> Pair | None:
        """A size that the model takes, if it is choosy."""
        return None

    def loss_cut(self, model: nn.Module) -> str | None:
        """If `forward` computes a loss from labels: the child after which only that is left."""
        return None

    def functional_dropout(self, module: nn.Module) -> tuple[str, type[Graft], float] | None:
        """If the module's head drops out with a function: the method, the mixin that splits it, and the rate."""
        return None

    def model_grafts(self, model: nn.Module) -> list[type[Graft]]:
        """What a converted model needs, so that the host saves it as converted."""
        return []

    def pooled_block_grafts(self, block: nn.Module) -> list[type[Graft]]:
        """What a module needs that holds pooled filters."""
        return []

    def open_folder(self, folder: Path, config: dict[str, Any]) -> tuple[nn.Module, dict[str, Tensor]] | None:
        """If the host saved this folder: the plain model, and the whole state dict."""
        return None


def backbone_advice(path: str) -> str:
    return (
        f"Call wrap_detector(model). Its backbone also takes FME, as in convert_model({path}, FME()), and the whole "
        "model takes FRPC."
    )
