"""The one plot style. Colours are Okabe and Ito's and Paul Tol's, which colour-blind readers can tell apart."""

import base64
import io
from typing import Any

import matplotlib
from cycler import cycler
from matplotlib.figure import Figure

from shrinklab.config.schemes import CUSTOM, SCHEMES

COLOURS = {"base": "#777777", CUSTOM: "#332288"} | {name: scheme.colour for name, scheme in SCHEMES.items()}
OTHERS = ["#CC79A7", "#56B4E9", "#E69F00", "#000000"]
LIGHT = "#CCCCCC"

matplotlib.rcParams.update({
    "axes.prop_cycle": cycler(color=OTHERS),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "font.size": 9.5,
    "legend.frameon": False,
    "text.parse_math": False,
})  # fmt: skip


class Chart(Figure):
    """A figure that shows itself as a still picture, with or without a browser."""

    def _repr_png_(self) -> bytes:
        return self.as_png()

    def as_png(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", metadata={"Software": None})
        return buffer.getvalue()

    def as_html(self) -> str:
        return f'<img alt="chart" src="data:image/png;base64,{base64.b64encode(self.as_png()).decode()}">'


def chart(*titles: str, height: float = 3.0, layout: Any = "constrained") -> tuple[Chart, Any]:
    """Make a figure with a row of panels, one for each title."""
    figure = Chart(figsize=(7 if len(titles) == 1 else 10, height), dpi=96, layout=layout)
    panels = figure.subplots(1, len(titles), squeeze=False)[0]
    for panel, title in zip(panels, titles, strict=True):
        panel.set_title(title)
    return figure, panels


def bars(panel: Any, values: dict[str, float], colours: Any, unit: str, label: str = "{:,.0f}") -> None:
    drawn = panel.barh(list(values), list(values.values()), color=colours, height=0.65)
    panel.bar_label(drawn, fmt=label, padding=3)
    panel.invert_yaxis()
    panel.margins(x=0.18)
    panel.set_xlabel(unit)
