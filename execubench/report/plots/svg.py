"""Static plots, as SVG that follows the reader's light or dark mode."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure

# Each colour as it is drawn, and what takes its place in dark mode.
INK, QUIET, BAND, PAPER = "#1b1f24", "#5d6570", "#e8ebef", "#fffffe"
BLUE, ORANGE = "#0072b2", "#d55e00"
DARK = {INK: "#e6e8eb", QUIET: "#9aa3ad", BAND: "#2a2f36", PAPER: "#15171a", BLUE: "#56b4e9", ORANGE: "#f0a050"}
STYLE: Any = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "execubench",
    "font.size": 10,
    "font.family": "sans-serif",
    "axes.spines.top": False,
    "axes.spines.left": False,
    "axes.spines.right": False,
    **dict.fromkeys(["text.color", "axes.labelcolor"], INK),
    **dict.fromkeys(["xtick.color", "ytick.color", "axes.edgecolor"], QUIET),
    **dict.fromkeys(["figure.facecolor", "axes.facecolor"], PAPER),
}


@contextmanager
def new_figure(width_in: float, height_in: float) -> Iterator[Figure]:
    with mpl.rc_context(STYLE):
        yield Figure(figsize=(width_in, height_in), layout="constrained")


def as_svg(figure: Figure) -> str:
    drawn = io.StringIO()
    figure.savefig(drawn, format="svg", metadata={"Date": None})
    rules = (
        f'[style*="{part}: {light}"] {{ {part}: {dark} !important }}'
        for light, dark in DARK.items()
        for part in ("fill", "stroke")
    )
    style = f"<style>@media (prefers-color-scheme: dark) {{ {' '.join(rules)} }}</style>"
    return drawn.getvalue().replace("</svg>", f"{style}</svg>")
