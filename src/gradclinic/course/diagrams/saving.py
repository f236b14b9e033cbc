"""The life of a saved tensor."""

from gradclinic.course.diagrams.sheet import ERROR, GONE, LIVE, MARGIN, NODE, STALE, TENSOR, Diagram, Sheet
from gradclinic.graph.dot import GREY

LEFT, CENTRE, RIGHT = 150, 320, 490

ALT = """\
Diagram: the life of a saved tensor.
1. Forward saves a reference and a version, not a copy. y = h.sin() makes the node SinBackward0,
   which points to the tensor h and notes that h is at version 0. The saved tensor is live.
2. Backward needs it to be still there, at that version. From live there are three ways on:
   backward(retain_graph=True) reads it and keeps it, so it stays live.
   backward() reads it and frees it, which is the normal end. Another backward raises "graph freed".
   An in-place write, such as h.add_(1), takes h to version 1 and leaves the saved tensor stale.
   A backward then raises "modified in place"."""


def saved_tensor() -> Diagram:
    """Saved by forward, read and freed by backward, and the two ways in which that goes wrong."""
    sheet = Sheet("The life of a saved tensor", height=560)
    _forward(sheet)
    _backward(sheet)
    return sheet.finish(ALT)


def _forward(sheet: Sheet) -> None:
    sheet.text(MARGIN, 56, "*1. Forward saves a reference and a version, not a copy*")
    sheet.text(MARGIN, 108, "`y = h.sin()`")
    node = sheet.box(CENTRE, 76, 210, 64, NODE)
    sheet.text(CENTRE, 92, "*SinBackward0*", centred=True)
    sheet.box(CENTRE, 107, 194, 25, LIVE, "● saved: `h`, at version 0")
    tensor = sheet.box(594, 76, 140, 64, TENSOR, "*the tensor* `h`", "its values", "its version: 0")

    sheet.arrow((112, 108), node.left)
    sheet.text(162, 97, "makes a node", ink=GREY, size=12, centred=True)
    sheet.arrow(node.right, tensor.left)
    sheet.text(472, 97, "points to", ink=GREY, size=12, centred=True)
    why = "The node will need `h`, because the derivative of `sin(h)` is `cos(h)`."
    sheet.text(CENTRE, 158, why, ink=GREY, size=12, centred=True)


def _backward(sheet: Sheet) -> None:
    sheet.text(MARGIN, 198, "*2. Backward needs it to be still there, at that version*")
    live = sheet.box(CENTRE, 218, 210, 52, LIVE, "*● live*", "saved at v0, and `h` is at v0")
    edge, _ = live.right
    sheet.arrow((edge, 232), (edge + 26, 232), (edge + 26, 256), (edge, 256))
    sheet.text(edge + 34, 244, "`backward(retain_graph=True)`", "reads it and keeps it")

    freed = sheet.box(LEFT, 356, 240, 52, GONE, "*× freed*", "the normal end, to save memory")
    sheet.arrow((CENTRE - 30, 270), (CENTRE - 30, 292), (LEFT, 292), freed.top)
    sheet.text(LEFT + 10, 323, "`backward()`", "reads it, then frees it")

    stale = sheet.box(RIGHT, 356, 240, 52, STALE, "*▲ stale*", "saved at v0, but `h` is now at v1")
    sheet.arrow((CENTRE + 30, 270), (CENTRE + 30, 292), (RIGHT, 292), stale.top)
    sheet.text(RIGHT + 10, 323, "`h.add_(1)`", "or another in-place write")

    message = ["“Trying to backward through", "the graph a second time”"]
    graph_freed = sheet.box(LEFT, 474, 240, 70, ERROR, "*✗ Error: graph freed*", *message)
    sheet.arrow(freed.bottom, graph_freed.top)
    sheet.text(LEFT + 10, 439, "`backward()` again", "finds nothing to read")

    message = ["“… has been modified by", "an inplace operation”"]
    modified = sheet.box(RIGHT, 474, 240, 70, ERROR, "*✗ Error: modified in place*", *message)
    sheet.arrow(stale.bottom, modified.top)
    sheet.text(RIGHT + 10, 439, "`backward()`", "finds another version")
