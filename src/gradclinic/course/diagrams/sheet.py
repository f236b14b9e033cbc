"""A sheet to draw on: boxes, arrows and text at given pixels, written out as SVG.

Text may hold `code` in backticks and *bold* between stars. It is not wrapped, so leave room for a wider font.
"""

import html
import re
from dataclasses import dataclass

from gradclinic.graph.dot import AMBER, BLUE, FONT, GREEN, GREY, INK, RED
from gradclinic.graph.picture import image_html

WIDTH = 680
MARGIN = 16
LINE_HEIGHT = 17
CODE_FONT = "Menlo,Consolas,Liberation Mono,monospace"

Point = tuple[float, float]


@dataclass(frozen=True)
class Look:
    """How a box is painted."""

    fill: str
    border: str
    ink: str = INK
    dashed: bool = False


# The first five are the looks of a graph picture's boxes and saved tensors.
NODE = Look("#f3f4f6", GREY)
TENSOR = Look("#dcebfb", BLUE)
LIVE = Look("#d3f0d9", GREEN, GREEN)
GONE = Look("white", GREY, GREY, dashed=True)
STALE = Look(RED, RED, "white")
SHARED = Look("#fff6dd", AMBER)
PLAIN = Look("white", GREY)
ERROR = Look("white", RED, RED)
LANE = Look("#f6f8fa", "#d0d7de")


@dataclass(frozen=True)
class Box:
    """The middle of each side of a drawn box, where arrows start and end."""

    top: Point
    bottom: Point
    left: Point
    right: Point


@dataclass(frozen=True, repr=False)
class Diagram:
    """A finished diagram. It shows itself in a notebook, and as its alt text anywhere else."""

    svg: str
    alt: str

    def __repr__(self) -> str:
        return self.alt

    def _repr_html_(self) -> str:
        return image_html(self.svg.encode(), "svg+xml", " ".join(self.alt.split()))


class Sheet:
    """A white page with a title. What is drawn later lies on top."""

    def __init__(self, title: str, height: int) -> None:
        self._height = height
        self._shapes = [f'<rect width="{WIDTH}" height="{height}" fill="white"/>']
        self.text(MARGIN, 24, f"*{title}*", size=16)

    def text(
        self, x: float, y: float, *lines: str, ink: str = INK, size: int = 13, centred: bool = False
    ) -> None:
        """Write lines that start at `x`, or are centred on it. The middle of the whole block is at `y`."""
        anchor = "middle" if centred else "start"
        first_baseline = y - (len(lines) - 1) * LINE_HEIGHT / 2 + size / 3
        for number, line in enumerate(lines):
            place = f'x="{x:g}" y="{first_baseline + number * LINE_HEIGHT:.0f}" text-anchor="{anchor}"'
            self._shapes.append(f'<text {place} fill="{ink}" font-size="{size}">{_marked_up(line)}</text>')

    def box(self, x: float, top: float, width: int, height: int, look: Look, *lines: str) -> Box:
        """Draw a box that is centred on `x`, with `lines` in its middle."""
        left, middle = x - width / 2, top + height / 2
        place = f'x="{left:g}" y="{top:g}" width="{width}" height="{height}" rx="6"'
        dashes = ' stroke-dasharray="5 3"' if look.dashed else ""
        self._shapes.append(f'<rect {place} fill="{look.fill}" stroke="{look.border}"{dashes}/>')
        self.text(x, middle, *lines, ink=look.ink, centred=True)
        return Box(top=(x, top), bottom=(x, top + height), left=(left, middle), right=(left + width, middle))

    def arrow(self, *points: Point) -> None:
        """Draw a line through `points`, with a head at the last."""
        path = " ".join(f"{x:g},{y:g}" for x, y in points)
        stroke = f'fill="none" stroke="{GREY}" stroke-width="1.5" stroke-linejoin="round"'
        self._shapes.append(f'<polyline points="{path}" {stroke} marker-end="url(#head)"/>')

    def step(self, y: float, heading: str, *lines: str) -> None:
        """Name a row in the left margin, with a few grey words under the name."""
        self.text(MARGIN, y - len(lines) * LINE_HEIGHT / 2, f"*{heading}*")
        self.text(MARGIN, y + LINE_HEIGHT / 2, *lines, ink=GREY, size=12)

    def finish(self, alt: str) -> Diagram:
        """The diagram, with `alt` to say the same in words."""
        size = f'width="{WIDTH}" height="{self._height}" viewBox="0 0 {WIDTH} {self._height}"'
        head = (
            '<marker id="head" markerWidth="6" markerHeight="5" refX="5.5" refY="2.5" orient="auto">'
            f'<path d="M0,0 L6,2.5 L0,5z" fill="{GREY}"/></marker>'
        )
        body = head + "".join(self._shapes)
        return Diagram(
            f'<svg {size} xmlns="http://www.w3.org/2000/svg" font-family="{FONT}">{body}</svg>', alt
        )


def _marked_up(line: str) -> str:
    line = html.escape(line, quote=False)
    line = re.sub(r"`(.+?)`", rf'<tspan font-family="{CODE_FONT}" font-size="12.5">\1</tspan>', line)
    return re.sub(r"\*(.+?)\*", r'<tspan font-weight="bold">\1</tspan>', line)
