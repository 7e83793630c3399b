"""What resolving and confirming settle for an `FME` or a `Route`. A checkpoint records it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from anyangle._checks import check_choice
from anyangle._engine.reduction import REDUCTIONS
from anyangle._engine.run import ALIGNMENTS
from anyangle._hosts.base import WHOLE, Place
from anyangle._structure import qualified
from anyangle._values.layouts import parse_layouts
from anyangle._views.grids import Lattice


@dataclass(frozen=True)
class Cover:
    place: Place
    reduce: str
    align: str
    lattice: Lattice | None = None
    layouts: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """Of each method's outputs. A child's method is named as in "body.forward"."""
    methods: tuple[str, ...] = ()
    """Besides `forward`, those that have an ensemble of their own around them."""
    seen: tuple[str, ...] | None = ()
    """The keys of the calls and the outputs that a run has confirmed. None if no run is due."""
    reason: str = ""
    """Why it covers the whole model, if a smaller place was tried first."""
    threshold: float | None = None
    """Where agreement stops, once it is calibrated."""

    @property
    def is_pending(self) -> bool:
        return self.seen == ()

    def is_around(self, method: str) -> bool:
        """Whether it merges that method's own outputs, which is exact by construction."""
        return self.place == WHOLE if method == "forward" else method in self.methods

    @property
    def where(self) -> str:
        kind, cut, on = self.place
        if kind in ("whole", "features"):
            return on or f"whole {'model' if kind == 'whole' else 'backbone'}"
        return f"{'through' if kind == 'after' else 'up to'} {qualified(on, cut)}"

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"place": self.place._asdict(), "lattice": self.lattice and self.lattice._asdict()}

    @staticmethod
    def from_dict(data: Mapping[str, Any]) -> "Cover":
        check_choice("place", data["place"]["kind"], ("whole", "features", "before", "after", "stages"))
        check_choice("reduce", data["reduce"], REDUCTIONS[1:])
        check_choice("align", data["align"], ALIGNMENTS[1:])
        for layouts in data["layouts"].values():
            parse_layouts(layouts)
        parts = {"place": Place(**data["place"]), "lattice": data["lattice"] and Lattice(**data["lattice"])}
        parts |= {"methods": tuple(data["methods"]), "seen": None if data["seen"] is None else tuple(data["seen"])}
        return Cover(**{**data, **parts})
