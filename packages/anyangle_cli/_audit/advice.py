"""A recommendation that follows from the measurements."""

import math
import shlex
from collections.abc import Sequence

from anyangle_cli._audit.findings import Finding, measure_of

_NEGLIGIBLE = 0.01
_FEW_IMAGES = 100
_CONVERT, _PREDICT = (f"anyangle {command} {{}} --data IMAGES --out FOLDER" for command in ("convert", "predict"))
_REMEDIES = {
    "accuracy": (
        f"{_CONVERT} --recipe Route. For a transformer, write 'Route(router=resnet18)'.",
        f"{_CONVERT} --recipe 'Route(by=agreement)'",
        "anyangle train {} --data IMAGES --out FOLDER",
    ),
    "IoU": (
        f"{_CONVERT} --recipe Route",
        f"{_PREDICT} --recipe FME",
        "anyangle train {} --data IMAGES --masks MASKS --out FOLDER",
    ),
    "AP": (
        f"{_PREDICT} --recipe 'Route(router=resnet18)' --calibrate UPRIGHT_IMAGES",
        f"{_PREDICT} --recipe FME",
        "in Detectron2, set INPUT.RANDOM_ROTATION to any.",
    ),
}
"""By measure: for images with an 'up', for those without, and for the angles between."""


def recommend(findings: Sequence[Finding]) -> list[str]:
    """Which model to use, and then what would help that one."""
    choice, advice = _choose(findings)
    advice += _next_steps(choice)
    if not choice.audit.accuracy:
        advice.append("Without labels this measures consistency alone: a model can be consistently wrong.")
    if choice.audit.images < _FEW_IMAGES:
        advice.append(f"This rests on only {choice.audit.images} image{'s' * (choice.audit.images > 1)}.")
    return advice


def _least_difference(*findings: Finding) -> float:
    """That is worth acting on: a point, or the sampling error if that is more."""
    return max(_NEGLIGIBLE, math.hypot(*(finding.audit.score.standard_error for finding in findings)))


def _choose(findings: Sequence[Finding]) -> tuple[Finding, list[str]]:
    """The cheapest of those that the sample cannot tell from the best."""
    ranked = sorted(findings, key=lambda finding: -finding.audit.score.mean)
    best, measure = ranked[0], measure_of(findings)
    if len(ranked) == 1:
        return best, []

    def is_level(finding: Finding) -> bool:
        return best.audit.score.mean - finding.audit.score.mean <= _least_difference(best, finding)

    choice = min(filter(is_level, ranked), key=lambda finding: finding.audit.cost.flops)
    rival = next(finding for finding in ranked if finding is not choice)
    ours, theirs = choice.audit, rival.audit
    verdict = "is within the sampling error of" if is_level(rival) else "beats"
    cost = ours.cost.flops / max(1, theirs.cost.flops)
    advice = [
        f"For images at any angle, use {choice.name}. Its {measure} of {ours.score.mean:.1%} {verdict} the "
        f"{theirs.score.mean:.1%} of {rival.name}, for {cost:.2g}× the arithmetic."
    ]
    upright = max(ranked, key=lambda finding: finding.audit.score.upright)
    if (gain := upright.audit.score.upright - ours.score.upright) > _least_difference(choice, upright):
        advice.append(f"If your images are always upright, {upright.name} is {100 * gain:.1f} points more accurate.")
    return choice, advice


def _next_steps(finding: Finding) -> list[str]:
    score, name = finding.audit.score, finding.name
    at_quarters = 0.0 if finding.audit.is_invariant else score.upright - score.quarter_turns
    # An ensemble over the quarter turns would mend their loss, and leave about this much.
    between = score.turning_loss - max(0.0, at_quarters) * 3 / 4
    advice, least = [], _least_difference(finding)
    source, changes = shlex.join(finding.source or [name]), 1 - finding.audit.agreement.quarter_turns
    routed, merged, trained = (text.format(source) for text in _REMEDIES[finding.audit.measure])
    if finding.audit.accuracy and at_quarters > least:
        advice.append(
            f"{name} loses {100 * at_quarters:.1f} points at quarter turns, so these images have an 'up'. To make it "
            f"exact there: {routed}"
        )
    elif not finding.audit.is_invariant and changes > _NEGLIGIBLE:
        is_level = finding.audit.accuracy and at_quarters <= _NEGLIGIBLE  # A larger loss may be real, on few images.
        verdict = ", and no turn is better: they have no 'up'" if is_level else ""
        advice.append(
            f"{name} changes {changes:.1%} of its answers at quarter turns{verdict}. To make it exact there: {merged}"
        )
        advice += [] if verdict else ["If these images have an 'up', as photos do, the recipe Route is more accurate."]
    if between > least:
        advice.append(
            f"{name} loses {100 * score.turning_loss:.1f} points to turning, over all angles. Between the quarter "
            f"turns, train it on turned images: {trained}"
        )
    if not advice:
        advice.append(f"Turning costs {name} too little to show on these images, so it needs no change.")
    if score.resampling_loss > least:
        advice.append(
            f"Blank corners and interpolation cost it {100 * score.resampling_loss:.1f} points in this test. "
            "Photos that were taken at an angle have neither."
        )
    return advice
