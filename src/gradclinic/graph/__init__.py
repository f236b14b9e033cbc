"""Read an autograd graph into plain data, fold it, and draw it."""
