"""What only the lessons use: exercises and their checks, comparisons, widgets, plots and diagrams."""
