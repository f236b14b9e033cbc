"""One training step of DDP on two ranks. Time runs down the page."""

from itertools import pairwise
from typing import NamedTuple

from gradclinic.course.diagrams.sheet import (
    GONE,
    LANE,
    LIVE,
    PLAIN,
    SHARED,
    TENSOR,
    Box,
    Diagram,
    Point,
    Sheet,
)
from gradclinic.graph.dot import AMBER, GREY

RANK_0, BETWEEN, RANK_1 = 233, 403, 573
BOX_WIDTH = 176

ALT = """\
Diagram: one DDP step on two ranks, following a weight w2.
1. Start: both ranks hold the same weights; w2 is 1.0.
2. Forward: rank 0 reads batch A and rank 1 batch B. Each tells DDP to expect a gradient for every parameter.
3. Backward marks each parameter ready when its gradient is in, last layer first. w2's gradient is 2 on rank 0
   and 4 on rank 1. Bucket 0, with w2 and b2, is full first, and is all-reduced while backward goes on to
   fill bucket 1, with w1 and b1. Bucket 1 is all-reduced next, and backward waits for both.
4. Result: when backward returns, both ranks hold the same averaged gradient; w2's is 3.
5. Step: each rank's own optimizer steps, at a learning rate of 0.1. Nothing is sent.
6. End: the weights are still equal; w2 is 0.7. Only gradients were exchanged."""


class Lane(NamedTuple):
    """The boxes of one rank that an all-reduce reads or writes."""

    bucket_0: Box
    bucket_1: Box
    averaged: Box


def ddp_step() -> Diagram:
    """How two ranks with different data keep equal weights, by averaging buckets of gradients."""
    sheet = Sheet("One DDP step on two ranks", height=650)
    sheet.step(100, "1. Start")
    sheet.step(166, "2. Forward", "each rank reads", "its own batch")
    sheet.step(
        283, "3. Backward", "marks a parameter", "ready when its", "gradient is in,", "last layer first"
    )
    sheet.step(475, "4. Result", "backward returns")
    sheet.step(539, "5. Step", "learning rate 0.1")
    sheet.step(603, "6. End")

    left = _rank(sheet, RANK_0, "rank 0", batch="A", gradient=2)
    right = _rank(sheet, RANK_1, "rank 1", batch="B", gradient=4)

    # Each all-reduce is drawn level with what the ranks do in the meantime.
    first = sheet.box(BETWEEN, 309, 100, 60, SHARED, "*all-reduce*", "bucket 0", "(2+4)/2 = 3")
    second = sheet.box(BETWEEN, 392, 140, 42, SHARED, "*all-reduce*", "bucket 1")
    sheet.text(BETWEEN, 230, "a full bucket", "is sent at once", ink=AMBER, size=12, centred=True)
    _turn_down(sheet, left.bucket_0.right, first, offset=-16)
    _turn_down(sheet, right.bucket_0.left, first, offset=16)
    _turn_down(sheet, left.bucket_1.right, second, offset=-61)
    _turn_down(sheet, right.bucket_1.left, second, offset=61)
    sheet.arrow(first.bottom, second.top)
    sheet.arrow(second.bottom, (BETWEEN, 475), left.averaged.right)
    sheet.arrow(second.bottom, (BETWEEN, 475), right.averaged.left)

    sheet.text(BETWEEN, 100, "*same weights*", centred=True)
    sheet.text(BETWEEN, 166, "*different data*", centred=True)
    sheet.text(BETWEEN, 490, "*same gradients*", centred=True)
    sheet.text(BETWEEN, 539, "nothing is sent", ink=GREY, size=12, centred=True)
    sheet.text(BETWEEN, 603, "*same weights*", centred=True)
    return sheet.finish(ALT)


def _rank(sheet: Sheet, x: int, name: str, batch: str, gradient: int) -> Lane:
    sheet.box(x, 46, BOX_WIDTH + 14, 588, LANE)
    sheet.text(x, 62, f"*{name}*", centred=True)
    expects = ["tells DDP to expect a", "gradient per parameter"]
    boxes = [
        sheet.box(x, 79, BOX_WIDTH, 42, TENSOR, "*weights*", "`w2 = 1.0`"),
        sheet.box(x, 137, BOX_WIDTH, 60, PLAIN, f"*forward on batch {batch}*", *expects),
        bucket_0 := _bucket(sheet, x, 213, "*bucket 0* is full", ["w2", "b2"], f"`w2.grad = {gradient}`"),
        bucket_1 := _bucket(sheet, x, 309, "*bucket 1* fills meanwhile", ["w1", "b1"]),
        sheet.box(x, 392, BOX_WIDTH, 42, GONE, "backward waits for", "every all-reduce"),
        averaged := sheet.box(x, 454, BOX_WIDTH, 42, SHARED, "*averaged gradients*", "`w2.grad = 3`"),
        sheet.box(x, 518, BOX_WIDTH, 42, PLAIN, "*its own optimizer*", "`optimizer.step()`"),
        sheet.box(x, 582, BOX_WIDTH, 42, TENSOR, "*weights*", "`w2 = 0.7`"),
    ]
    for earlier, later in pairwise(boxes):
        sheet.arrow(earlier.bottom, later.top)
    return Lane(bucket_0, bucket_1, averaged)


def _bucket(sheet: Sheet, x: int, top: int, title: str, parameters: list[str], note: str = "") -> Box:
    bucket = sheet.box(x, top, BOX_WIDTH, 80 if note else 60, PLAIN)
    sheet.text(x, top + 15, title, centred=True)
    for offset, parameter in zip((-42, 42), parameters, strict=True):
        sheet.box(x + offset, top + 29, 80, 24, LIVE, f"`{parameter}` ready")
    if note:
        sheet.text(x, top + 66, note, centred=True)
    return bucket


def _turn_down(sheet: Sheet, start: Point, target: Box, offset: int) -> None:
    """An arrow that runs level from `start`, then down into `target`, `offset` pixels from its middle."""
    x, top = target.top
    sheet.arrow(start, (x + offset, start[1]), (x + offset, top))
