"""The feature map ensemble as a layer."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from anyangle._checks import check_choice
from anyangle._engine.choosing import every_view
from anyangle._engine.reduction import REDUCTIONS
from anyangle._engine.run import ALIGNMENTS, Engine, Run
from anyangle._values.directions import Directions, has_coordinates, parse_directions
from anyangle._values.inputs import Inputs, Signature
from anyangle._values.layouts import parse_layouts, stated_layouts
from anyangle._views.sets import parse_views, views_name


class FeatureEnsemble(nn.Module):
    """Runs a backbone on views of its input, reverses the feature maps, and reduces them to one.

    The options are those of the `FME` recipe. `reduce="auto"` is the max, or for points and boxes the mean, and
    `align="auto"` is `"none"`. Nothing is found by a run: an output is read as `layouts` says, or else as
    `"b"`, `"b c"`, `"b c h w"` or `"b c d h w"`.
    """

    def __init__(
        self,
        backbone: nn.Module,
        views: str | Sequence[str] = "c4",
        reduce: str = "auto",
        align: str = "auto",
        directions: Directions | Sequence[Directions] = (),
        layouts: Mapping[str | int, str] | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(backbone, nn.Module):
            raise TypeError(f"The backbone must be an nn.Module, not a {type(backbone).__name__}.")
        check_choice("reduce", reduce, REDUCTIONS)
        check_choice("align", align, ALIGNMENTS)
        self.views = views_name(views)
        parsed, stated = parse_views(self.views), parse_layouts(dict(stated_layouts(layouts)))
        meanings = parse_directions(directions, parsed, reduce)
        if reduce == "auto":
            reduce = "mean" if has_coordinates(meanings) else "max"
        signature = Signature.of(backbone.forward, stated)
        self.engine = Engine(
            parsed,
            reduce,
            "none" if align == "auto" else align,
            meanings,
            signature,
            stated,
            expects_tokens=bool(stated),
        )
        self.backbone = backbone

    def forward(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        args = args if x is None else (x, *args)
        return every_view(Run(self.engine, self.backbone, Inputs(args, kwargs, self.engine.signature), self.backbone))

    def extra_repr(self) -> str:
        return f"views={self.views!r}, reduce={self.engine.reduce!r}, align={self.engine.align!r}"
