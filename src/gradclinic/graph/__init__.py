"""Read an autograd graph into plain data, fold it, and draw it."""

from gradclinic.graph.picture import draw

__all__ = ["draw"]
