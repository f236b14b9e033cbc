"""What gradclinic's four tools add to `import torch`: both timed in each of 11 fresh processes."""

import statistics
import subprocess
import sys

PROGRAM = """
from time import perf_counter
start = perf_counter()
import torch
middle = perf_counter()
from gradclinic import DataParallel, draw, explain, run_ranks
explain()
print(middle - start, perf_counter() - middle)
"""

runs = [map(float, subprocess.check_output([sys.executable, "-c", PROGRAM]).split()) for _ in range(11)]
torch_time, added = map(statistics.median, zip(*runs, strict=True))
print("| `import torch` | gradclinic adds | share |\n|---|---|---|")
print(f"| {torch_time * 1000:.0f} ms | {added * 1000:.0f} ms | {added / torch_time:.1%} |")
