"""Time `%%ddp` beside torchrun and accelerate's notebook_launcher, and weigh them.

Each launcher gets a fresh Jupyter kernel that has imported torch, and each cell trains one DDP step of an
MLP on gloo. Times run from sending the cell to the kernel's reply. Needs Linux and the `bench` extra.
"""

import argparse
import contextlib
import os
import socket
import statistics
import tempfile
import time
from pathlib import Path

import psutil
from jupyter_client.manager import start_new_kernel

STEP = """
import os, time, torch, torch.distributed as dist

def step(mode):
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
    ddp = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(ddp.parameters(), lr=0.1)
    if mode == "fail" and dist.get_rank() == 1:
        raise ValueError("on purpose")
    ddp(torch.randn(32, 64)).pow(2).mean().backward()
    optimizer.step()
    if mode == "pause":
        open(f"paused{dist.get_rank()}", "w").close()
        while not os.path.exists("resume"):
            time.sleep(0.05)
    return ddp

def main(mode):
    dist.init_process_group("gloo")
    step.kept = step(mode)
    dist.barrier()
"""

# os._exit spares torchrun the interpreter's slow, and with gloo sometimes stuck, shutdown.
SCRIPT = STEP + "\nimport sys\nmain(sys.argv[1])\nos._exit(0)\n"

CELLS = {
    "%%ddp": "%%ddp --backend gloo --ranks {ranks}\nstep({mode!r});",
    "torchrun": (
        "import subprocess, sys\n"
        "subprocess.run([sys.executable, '-m', 'torch.distributed.run', '--nproc-per-node={ranks}',"
        " '--master-port={port}', 'script.py', {mode!r}], check=True, capture_output=True)"
    ),
    # Without _dynamo in the kernel, each of accelerate's forks would import it again.
    "accelerate": (
        "import accelerate, torch._dynamo\n"
        "accelerate.notebook_launcher(main, ({mode!r},), num_processes={ranks}, use_port='{port}')"
    ),
}


@contextlib.contextmanager
def kernel(setup):
    """A fresh kernel in an empty folder that has run `setup`: its manager, its client and the folder."""
    with tempfile.TemporaryDirectory() as folder, open(os.devnull, "w") as quiet:
        environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "TMPDIR": folder}
        manager, client = start_new_kernel(cwd=folder, env=environment, stdout=quiet, stderr=quiet)
        try:
            timed(client, setup)
            yield manager, client, Path(folder)
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)


def timed(client, cell, expect="ok"):
    start = time.perf_counter()
    reply = client.execute_interactive(cell, output_hook=lambda _: None, timeout=120, stop_on_error=False)
    assert reply["content"]["status"] == expect, reply["content"]
    return time.perf_counter() - start


def family(manager):
    process = psutil.Process(manager.provisioner.pid)
    return [process, *process.children(recursive=True)]


def megabytes(manager):
    """Proportional memory of a kernel and all that it started."""
    return sum(process.memory_full_info().pss for process in family(manager)) / 2**20


def wait_for(condition):
    patience = time.monotonic() + 120
    while not condition():
        if time.monotonic() > patience:
            raise TimeoutError("the ranks never got there")
        time.sleep(0.02)


def measure(launcher, ranks, repeats):
    def cell(mode):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            return CELLS[launcher].format(ranks=ranks, mode=mode, port=probe.getsockname()[1])

    with kernel(STEP + "%load_ext gradclinic" * (launcher == "%%ddp")) as (manager, client, folder):
        (folder / "script.py").write_text(SCRIPT)
        first = timed(client, cell("train"))
        warm = statistics.median(timed(client, cell("train")) for _ in range(repeats))
        recovery = timed(client, cell("fail"), "error") + timed(client, cell("train"))
        request = client.execute(cell("pause"))
        wait_for(lambda: len(list(folder.glob("paused*"))) == ranks)
        memory = megabytes(manager)
        (folder / "resume").touch()
        assert client.get_shell_msg(timeout=120)["parent_header"]["msg_id"] == request
    return first, warm, recovery, memory


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4, 8])
    parser.add_argument(
        "--repeats", type=int, default=15, help="warm cells; torchrun gets 3, or 1 past 2 ranks"
    )
    options = parser.parse_args()
    print("| ranks | launcher | first cell, s | warm cell, s | vs %%ddp | failure + next cell, s | PSS, MB |")
    print("|--:|---|--:|--:|--:|--:|--:|")
    for ranks in options.ranks:
        ours = None
        for launcher in CELLS:
            repeats = options.repeats if launcher != "torchrun" else 3 if ranks <= 2 else 1
            try:
                first, warm, recovery, memory = measure(launcher, ranks, repeats)
            except TimeoutError:
                print(f"| {ranks} | {launcher} | a cell did not end in 120 s | | | | |", flush=True)
                continue
            ours = ours or warm
            figures = f"{first:.2f} | {warm:.3f} | {warm / ours:.1f}× | {recovery:.2f} | {memory:.0f}"
            print(f"| {ranks} | {launcher} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
