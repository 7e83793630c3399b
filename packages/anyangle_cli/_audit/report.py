"""One HTML file that needs nothing else. Users' names reach it only through the template, which escapes them."""

import base64
import io
from collections.abc import Sequence
from typing import Any

import jinja2
from matplotlib.figure import Figure
from PIL import ImageOps

from anyangle_cli._audit.findings import Example, Finding, measure_of, summary
from anyangle_cli._errors import printable

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#8c8c00")
_THUMBNAIL = (320, 320)

type Values = Sequence[float]


def render_report(data: str, findings: Sequence[Finding], examples: Sequence[Example], advice: Sequence[str]) -> str:
    audits, angles = [finding.audit for finding in findings], findings[0].audit.angles
    charts = []
    for title, curves in (
        (audits[0].measure, [a.accuracy for a in audits]),
        ("agreement", [a.agreement for a in audits]),
    ):
        if known := [curve for curve in curves if curve]:
            lines, controls = [curve.turned for curve in known], [curve.control for curve in known]
            charts.append((title, _chart(angles, lines, controls, title, (5.6, 3.3))))
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("anyangle_cli._audit", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    pages.filters["printable"] = printable
    return pages.get_template("report.html").render(
        data=data,
        images=audits[0].images,
        angles=len(angles),
        measure=measure_of(findings),
        is_of_classes=audits[0].measure == "accuracy",
        tilts=audits[0].tilts,
        names=[finding.name for finding in findings],
        colours=COLOURS,
        rows=summary(findings),
        advice=advice,
        charts=charts,
        examples=[_card(example, findings) for example in examples],
    )


def _card(example: Example, findings: Sequence[Finding]) -> dict[str, Any]:
    angles, is_of_classes, notes = findings[0].audit.angles, findings[0].audit.measure == "accuracy", []
    for finding, curve in zip(findings, example.curves, strict=True):
        lowest = curve.probabilities.index(min(curve.probabilities))
        fall = f"{curve.probabilities[0]:.0%} upright, {curve.probabilities[lowest]:.0%} at {angles[lowest]:.0f}°"
        target, answer = (finding.labels.title(index) for index in (curve.target, curve.answers[lowest]))
        notes.append(f"{target} {fall}, where it says {answer}" if is_of_classes else fall)
    ImageOps.fit(example.photo, _THUMBNAIL).save(thumbnail := io.BytesIO(), "JPEG", quality=85)
    chart = _chart(
        angles,
        [curve.probabilities for curve in example.curves],
        [],
        "probability" if is_of_classes else "score",
        (3.8, 1.9),
    )
    return {"file": example.file, "photo": _address("image/jpeg", thumbnail), "chart": chart, "notes": notes}


def _chart(
    angles: Values, lines: Sequence[Values], controls: Sequence[Values], title: str, size: tuple[float, float]
) -> str:
    figure = Figure(figsize=size, layout="constrained")
    axes = figure.subplots()
    for group, style in ((controls, {"linestyle": ":", "linewidth": 1.3}), (lines, {"linewidth": 1.8})):
        for values, colour in zip(group, COLOURS, strict=False):
            closed = [100 * value for value in (*values, values[0])]
            axes.plot([*angles, 360], closed, color=colour, clip_on=False, **style)
    axes.set(xlim=(0, 360), ylim=(0, 100), ylabel=f"{title}, %")
    axes.set_xticks(turns := range(0, 361, 90), [f"{turn}°" for turn in turns])
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    figure.savefig(drawn := io.BytesIO(), format="svg", metadata={"Date": None})
    return _address("image/svg+xml", drawn)


def _address(kind: str, content: io.BytesIO) -> str:
    return f"data:{kind};base64,{base64.b64encode(content.getvalue()).decode()}"
