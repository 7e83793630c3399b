"""What an audit found, as plain data."""

import statistics
from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class Curve:
    """A score from 0 to 1 at each angle."""

    turned: list[float]
    control: list[float]
    """For upright images with the blank corners and the blur that the turn would have given them."""
    standard_error: float
    """Of `mean`, over the images."""

    @property
    def upright(self) -> float:
        return self.turned[0]

    @property
    def quarter_turns(self) -> float:
        """The mean at 90°, 180° and 270°, where no pixel is lost or blurred."""
        return statistics.fmean(self.turned[:: len(self.turned) // 4][1:])

    @property
    def mean(self) -> float:
        return statistics.fmean(self.turned)

    @property
    def resampling_loss(self) -> float:
        """The part of `upright - mean` that blank corners and interpolation cause."""
        return self.upright - statistics.fmean(self.control)

    @property
    def turning_loss(self) -> float:
        """The rest of `upright - mean`."""
        return statistics.fmean(self.control) - self.mean


@dataclass(frozen=True)
class WorstImage:
    index: int
    """Its place among all the images, in the order in which they came."""
    target: int
    """Its label, or without one the upright answer. For a mask this is -1, and so are the `answers`."""
    probabilities: list[float]
    """Of the target, at each angle. For a mask, the image's own score."""
    answers: list[int]

    @property
    def drop(self) -> float:
        return self.probabilities[0] - statistics.fmean(self.probabilities)


@dataclass(frozen=True)
class Cost:
    parameters: int
    flops: float
    """For one image, in convolutions, matrix products and attention: two for each multiply-add."""
    seconds: float
    """For one image, at the batch size that was given."""


@dataclass(frozen=True)
class Audit:
    angles: list[float]
    """Degrees anticlockwise, from 0."""
    images: int
    accuracy: Curve | None
    """By the `measure`. None without labels."""
    agreement: Curve
    """With the model's own answer for the upright image, or for each of its pixels."""
    largest_change: float
    """Of any logit at a quarter turn."""
    is_invariant: bool
    """Whether that change is no more than rounding."""
    first_inequivariant_layer: str | None
    """The first layer whose map no longer turns with the image, past any ensemble. None if the model is invariant."""
    worst: list[WorstImage]
    """Those whose target loses the most probability by turning, the worst first."""
    cost: Cost
    measure: str = "accuracy"
    """For masks it is `"IoU"`: each class's over all pixels, and then the mean over the classes."""
    tilts: int | None = None
    """How many each image got, if not all. Neighbouring angles may then share one value."""

    @property
    def score(self) -> Curve:
        """Accuracy, or without labels agreement."""
        return self.accuracy or self.agreement

    def to_dict(self) -> dict[str, Any]:
        """Plain data for JSON, with the curves' summaries."""
        data = asdict(self)
        for name, curve in (("accuracy", self.accuracy), ("agreement", self.agreement)):
            for summary in ("upright", "quarter_turns", "mean", "resampling_loss", "turning_loss") if curve else ():
                data[name][summary] = getattr(curve, summary)
        return data
