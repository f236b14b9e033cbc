"""What only the lessons use: exercise checks, widgets and plots."""
