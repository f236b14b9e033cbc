"""Draw autograd graphs, run DDP ranks from a cell, and find the line behind an autograd error."""
