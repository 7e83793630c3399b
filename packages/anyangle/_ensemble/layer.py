"""The feature map ensemble as a layer."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from anyangle._checks import check_choice
from anyangle._ensemble.directions import Directions, parse_directions
from anyangle._ensemble.merge import ALIGNMENTS, REDUCTIONS, Ensemble
from anyangle._ensemble.views import parse_views, views_name


def build_ensemble(views: str, reduce: str, align: str, auto: str = "none", directions: Any = None) -> Ensemble:
    check_choice("reduce", reduce, REDUCTIONS)
    check_choice("align", align, ALIGNMENTS)
    parsed, align = parse_views(views), auto if align == "auto" else align
    return Ensemble(parsed, reduce, align, directions=parse_directions(directions, parsed))


class FeatureEnsemble(nn.Module):
    """Runs a backbone on views of its input, reverses the feature maps, and reduces them to one.

    The backbone may return a map (batch, channels, height, width), a vector, or lists and dicts of them.
    The options are those of the `FME` recipe; `align="auto"` is `"none"` here.
    """

    def __init__(
        self,
        backbone: nn.Module,
        views: str | Sequence[str] = "c4",
        reduce: str = "max",
        align: str = "auto",
        directions: Directions | Sequence[Directions] = (),
    ) -> None:
        super().__init__()
        if not isinstance(backbone, nn.Module):
            raise TypeError(f"The backbone must be an nn.Module, not a {type(backbone).__name__}.")
        self.views = views_name(views)
        self.ensemble = build_ensemble(self.views, reduce, align, directions=directions)
        self.backbone = backbone

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self.ensemble.around(self.backbone, self.backbone, x, *args, **kwargs)

    def extra_repr(self) -> str:
        return f"views={self.views!r}, reduce={self.ensemble.reduce!r}, align={self.ensemble.align!r}"
