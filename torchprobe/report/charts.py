"""Charts as inline SVG. Matplotlib is slow to import, so only HTML reports import this module."""

import io
import warnings
from collections.abc import Callable
from typing import Any

import matplotlib.style
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

COLORS = ("#e69f00", "#0072b2", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442")  # safe for colour blindness
GREY = "#b4bac2"
ALERT = "#c62828"

_STYLE: dict[str, Any] = {
    "text.parse_math": False,  # a `$` in a user's name is a dollar sign
    "svg.fonttype": "none",
    "svg.hashsalt": "torchprobe",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8c959f",
    "axes.formatter.useoffset": False,
    "axes.prop_cycle": cycler(color=COLORS),
    "legend.frameon": False,
}


def chart(draw: Callable[[Axes], object], description: str, *, width: float = 11, height: float = 2.8) -> Markup:
    """Have `draw` fill one pair of axes, sized in inches. Pass users' text through `units.printable` first."""
    svg = io.StringIO()
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not")  # the browser draws text
        figure = Figure(figsize=(width, height), layout="constrained")
        draw(figure.add_subplot())
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    element = svg.getvalue()[svg.getvalue().index("<svg") :]
    return Markup('<figure role="img" aria-label="{}">{}</figure>').format(description, Markup(element))
