"""What the table, the report and the recommendation are made from."""

from collections.abc import Sequence
from dataclasses import dataclass

from PIL import Image

from anyangle import Audit
from anyangle.extend import WorstImage
from anyangle_cli._labels import Labels


@dataclass(frozen=True)
class Finding:
    name: str
    audit: Audit
    labels: Labels
    source: Sequence[str] = ()
    """The arguments that open the model, if they are more than its name."""


@dataclass(frozen=True)
class Example:
    """One of some model's worst images."""

    file: str
    photo: Image.Image
    curves: Sequence[WorstImage]
    """One for each model."""


def measure_of(findings: Sequence[Finding]) -> str:
    return findings[0].audit.measure if findings[0].audit.accuracy else "agreement"


def summary(findings: Sequence[Finding]) -> list[tuple[str, list[str]]]:
    """The table: a title, and a value for each model."""
    audits, measure = [finding.audit for finding in findings], measure_of(findings)
    scores = [audit.score for audit in audits]
    rows = [
        (f"{measure}, quarter turns", [f"{score.quarter_turns:.1%}" for score in scores]),
        (f"{measure}, all angles", [f"{score.mean:.1%} ± {100 * score.standard_error:.1f}" for score in scores]),
        ("points lost to turning", [_points(score.turning_loss) for score in scores]),
        ("points lost to corners and blur", [_points(score.resampling_loss) for score in scores]),
    ]
    if measure != "agreement":
        rows.insert(0, (f"{measure}, upright", [f"{score.upright:.1%}" for score in scores]))
        rows.append(("agreement with upright", [f"{audit.agreement.mean:.1%}" for audit in audits]))
    return [
        *rows,
        ("equivariance lost at", [_lost_at(audit) for audit in audits]),
        ("GFLOPs per image", [_three_digits(audit.cost.flops / 1e9) for audit in audits]),
        ("ms per image", [_three_digits(1000 * audit.cost.seconds) for audit in audits]),
    ]


def _points(fraction: float) -> str:
    return f"{round(100 * fraction, 1) + 0.0:.1f}"  # Adding zero drops the sign of -0.0.


def _lost_at(audit: Audit) -> str:
    unknown = "not traced" if audit.measure == "AP" else "an unnamed step"
    return "nowhere" if audit.is_invariant else audit.first_inequivariant_layer or unknown


def _three_digits(value: float) -> str:
    return f"{float(f'{value:.3g}'):,g}"
