"""One adapter for each host. It says all that is known about that host, and no other file names the host's classes."""

from torch import nn

from anyangle._grafts import graft, has_graft, ungraft
from anyangle._hosts.base import WRAPPER_KEY, Host
from anyangle._hosts.detectors.base import Detectors
from anyangle._hosts.detectron2 import Detectron2
from anyangle._hosts.hugging_face import HuggingFace
from anyangle._hosts.smp import SegmentationModels
from anyangle._hosts.timm import Timm
from anyangle._hosts.torchvision import Torchvision
from anyangle._hosts.ultralytics import Ultralytics
from anyangle._structure import is_a, matches, pools_to_one_cell

# Detectron2 comes first, since a timm model can be made one of its backbones.
HOSTS = (Detectron2(), Timm(), Torchvision(), HuggingFace(), SegmentationModels(), Ultralytics())
_USERS = Host()
_GLOBAL_POOLS = tuple(pool for host in HOSTS for pool in host.global_pools)
_ANY_LAYOUT = ("torch.nn.*", *(package for host in HOSTS for package in host.any_layout))
CHECKPOINTING_FLAGS = tuple(host.checkpointing_flag for host in HOSTS if host.checkpointing_flag)
INPUT_LAYOUTS = {name: layout for host in HOSTS for name, layout in host.input_layouts.items()}


def host_of(module: nn.Module) -> Host:
    return next((host for host in HOSTS if host.owns(module)), _USERS)


def detectors_of(model: nn.Module) -> Detectors | None:
    return next(filter(None, (host.detectors(model) for host in HOSTS)), None)


def refresh_host_grafts(model: nn.Module) -> None:
    """Have its host save the model as converted, for as long as it is converted or wrapped."""
    for mixin in [mixin for host in HOSTS for mixin in host.model_grafts(model)]:
        if has_graft(model, mixin):
            ungraft(model, mixin)
        if getattr(model, "_anyangle_plans", None) or hasattr(model, WRAPPER_KEY):
            graft(model, mixin, None)


def is_hosts_code(python_module: str) -> bool:
    return matches(python_module, ("torch.nn.*", *(package for host in HOSTS for package in host.packages)))


def is_global_pool(module: nn.Module) -> bool:
    return pools_to_one_cell(module) or is_a(module, _GLOBAL_POOLS)


def takes_any_layout(model: nn.Module) -> bool:
    """Whether the model is known to run on channels-last tensors."""
    return all(matches(package, _ANY_LAYOUT) for package in {type(module).__module__ for module in model.modules()})


def trains_in_any_layout(model: nn.Module) -> bool:
    """oneDNN overruns a buffer in the gradient of a narrow, strided 1×1 convolution, if that is channels-last."""
    return takes_any_layout(model) and not any(
        layer.kernel_size == (1, 1) and max(layer.stride) > 1 and layer.in_channels // layer.groups < 16
        for layer in model.modules()
        if isinstance(layer, nn.Conv2d)
    )
