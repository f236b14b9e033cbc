"""What recording costs: step time beside no tool and anomaly mode, and memory over a long run.

    python benchmarks/explain_overhead.py

The three conditions take turns in short rounds, so that a busy moment hits them alike. Times are the median
over the rounds, on one thread. Memory is the resident size of this process during one recorded run.
"""

import contextlib
import gc
import platform
import statistics
import time
import warnings

import psutil
import torch
from torch import nn

import gradclinic

ROUNDS = 15
TOOLS = {
    "no tool": contextlib.nullcontext,
    "anomaly mode": torch.autograd.detect_anomaly,
    "explain": gradclinic.explain,
}


def trainer(model, inputs, optimizer, clips=False):
    labels = torch.randint(10, inputs.shape[:-1])

    def step():
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs).flatten(0, -2), labels.flatten()).backward()
        if clips:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return step


def mlp_model(inplace=False):
    return nn.Sequential(
        nn.Linear(32, 64), nn.ReLU(inplace), nn.Linear(64, 64), nn.ReLU(inplace), nn.Linear(64, 10)
    )


def mlp(optimizer, inplace=False, clips=False):
    model = mlp_model(inplace)
    return trainer(model, torch.randn(32, 32), optimizer(model.parameters(), lr=1e-3), clips)


def mlp_validation():
    model, inputs, labels = mlp_model(), torch.randn(32, 32), torch.randint(10, (32,))

    @torch.no_grad()
    def step():
        return nn.functional.cross_entropy(model(inputs), labels).item()

    return step


def transformer(width, batch, length):
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
    model = nn.Sequential(nn.TransformerEncoder(layer, 4), nn.Linear(width, 10))
    return trainer(model, torch.randn(batch, length, width), torch.optim.AdamW(model.parameters()))


def step_times(step, steps):
    rounds = {name: [] for name in TOOLS}
    for _ in range(ROUNDS):
        for name, tool in TOOLS.items():
            with tool():
                step()
                start = time.process_time()
                for _ in range(steps):
                    step()
                rounds[name].append((time.process_time() - start) / steps)
    return {name: statistics.median(times) for name, times in rounds.items()}


def resident_sizes(step, checkpoints):
    sizes = {}
    with gradclinic.explain():
        for count in range(1, max(checkpoints) + 1):
            step()
            if count in checkpoints:
                gc.collect()
                sizes[count] = psutil.Process().memory_info().rss / 2**20
    return sizes


def main():
    warnings.filterwarnings("ignore", "Anomaly Detection")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(
        f"torch {torch.__version__}, Python {platform.python_version()}, {platform.machine()}, one thread\n"
    )
    print("| model | no tool | anomaly mode | explain |\n|---|---|---|---|")
    for name, step, steps in [
        ("MLP 32-64-64-10, batch 32, SGD", mlp(torch.optim.SGD), 200),
        ("MLP 32-64-64-10, batch 32, Adam", mlp(torch.optim.Adam), 200),
        ("4-layer transformer, width 32, 4 x 16 tokens", transformer(32, 4, 16), 10),
        ("4-layer transformer, width 128, 8 x 32 tokens", transformer(128, 8, 32), 4),
        ("the MLP with SGD and in-place ReLUs", mlp(torch.optim.SGD, inplace=True), 100),
        ("the MLP with SGD and gradient clipping", mlp(torch.optim.SGD, clips=True), 100),
        ("the MLP in validation, under no_grad", mlp_validation(), 200),
    ]:
        plain, *others = step_times(step, steps).values()
        print(f"| {name} | {plain * 1e3:.2f} ms | " + " | ".join(f"{t / plain:.2f}×" for t in others) + " |")
    print("\n| recorded steps (MLP, Adam) | resident memory |\n|---|---|")
    for count, size in resident_sizes(mlp(torch.optim.Adam), (1_000, 3_000, 10_000)).items():
        print(f"| {count:,} | {size:.1f} MiB |")


if __name__ == "__main__":
    main()
