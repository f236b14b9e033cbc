"""One call of DataParallel on two GPUs. Time runs down the page."""

from itertools import pairwise

from gradclinic.course.diagrams.sheet import (
    ERROR,
    GONE,
    LANE,
    MARGIN,
    PLAIN,
    TENSOR,
    Box,
    Diagram,
    Look,
    Sheet,
)
from gradclinic.graph.dot import GREY

REPLICA_0, ORIGINAL, REPLICA_1 = 210, 394, 586
REPLICA_WIDTH, ORIGINAL_WIDTH, HEIGHT = 148, 168, 46

ALT = """\
Diagram: one call of DataParallel on two GPUs.
1. Scatter: a batch of 8 rows is split. Rows 0 to 3 go to GPU 0, and rows 4 to 7 to GPU 1.
2. Replicate: your module, on GPU 0, is copied afresh as replica 0 on GPU 0 and replica 1 on GPU 1.
3. Apply: each replica runs forward, so self.out = ... is set on the replica. Your module does not run.
4. Gather: what the replicas return is joined on GPU 0, as an output of 8 rows.
5. Discard: the replicas are thrown away, and self.out with them. Reading module.out raises AttributeError.
Later, backward sums the replicas' gradients into your module's .grad on GPU 0.
GPU 0 fills up first: besides its replica's work it holds the whole output, the loss, the summed gradients
and the optimizer's state."""


def data_parallel() -> Diagram:
    """Scatter, replicate, apply and gather: where an attribute is lost, and why GPU 0 fills up."""
    sheet = Sheet("One call of DataParallel on two GPUs", height=566)
    sheet.box(307, 46, 358, 456, LANE)
    sheet.text(307, 62, "*GPU 0*", centred=True)
    sheet.box(REPLICA_1, 46, REPLICA_WIDTH + 16, 456, LANE)
    sheet.text(REPLICA_1, 62, "*GPU 1*", centred=True)

    sheet.step(103, "1. Scatter", "split the batch")
    batch = _original(sheet, 80, TENSOR, "*the batch*", "8 rows")
    inputs = _replicas(sheet, 80, PLAIN, ["rows 0–3"], ["rows 4–7"])
    _send(sheet, batch, inputs)

    sheet.step(171, "2. Replicate", "on every call")
    module = _original(sheet, 148, TENSOR, "*your module*", "and its weights")
    replicas = _replicas(
        sheet, 148, PLAIN, ["*replica 0*", "a shallow copy"], ["*replica 1*", "a shallow copy"]
    )
    _send(sheet, module, replicas)

    sheet.step(239, "3. Apply", "`self` is a replica")
    forward = ["*runs forward*", "`self.out = ...`"]
    forwards = _replicas(sheet, 216, PLAIN, forward, forward)
    sheet.text(ORIGINAL, 239, "your module itself", "does not run", ink=GREY, size=12, centred=True)

    sheet.step(307, "4. Gather", "join the results")
    output = _original(sheet, 284, TENSOR, "*the output*, 8 rows", "and then the loss")
    results = _replicas(sheet, 284, PLAIN, ["returns 4 rows"], ["returns 4 rows"])
    _collect(sheet, results, output)

    sheet.step(375, "5. Discard", "as the call ends")
    gone = ["*thrown away*", "and its `out` too"]
    discarded = _replicas(sheet, 352, GONE, gone, gone)
    _original(sheet, 352, ERROR, "`module.out`", "*✗ AttributeError*")

    for column in zip(inputs, replicas, forwards, results, discarded, strict=True):
        for earlier, later in pairwise(column):
            sheet.arrow(earlier.bottom, later.top)

    sheet.step(467, "Backward", "comes later")
    summed = _original(sheet, 444, TENSOR, "*the summed* `.grad`", "and optimizer state")
    gradients = _replicas(sheet, 444, PLAIN, ["gradients of", "rows 0–3"], ["gradients of", "rows 4–7"])
    _collect(sheet, gradients, summed)

    moral = [
        "*Only what forward returns comes back.* An attribute set on `self` goes with its replica.",
        "*GPU 0 fills up first.* It does a replica's work, and holds the whole middle column as well.",
    ]
    sheet.text(MARGIN, 534, *moral)
    return sheet.finish(ALT)


def _original(sheet: Sheet, top: int, look: Look, *lines: str) -> Box:
    """A box in the middle column, for what exists only once."""
    return sheet.box(ORIGINAL, top, ORIGINAL_WIDTH, HEIGHT, look, *lines)


def _replicas(sheet: Sheet, top: int, look: Look, first: list[str], second: list[str]) -> tuple[Box, Box]:
    """A box in each replica's column."""
    return (
        sheet.box(REPLICA_0, top, REPLICA_WIDTH, HEIGHT, look, *first),
        sheet.box(REPLICA_1, top, REPLICA_WIDTH, HEIGHT, look, *second),
    )


def _send(sheet: Sheet, original: Box, replicas: tuple[Box, Box]) -> None:
    sheet.arrow(original.left, replicas[0].right)
    sheet.arrow(original.right, replicas[1].left)


def _collect(sheet: Sheet, replicas: tuple[Box, Box], original: Box) -> None:
    sheet.arrow(replicas[0].right, original.left)
    sheet.arrow(replicas[1].left, original.right)
