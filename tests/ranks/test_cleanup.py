"""Nothing is left behind, however a launch or its launcher ends."""

import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest

from gradclinic import run_ranks
from gradclinic.ranks import launch

BUSY_LAUNCHER = """
import os, time, torch, gradclinic

def busy(rank):
    batches = iter(torch.utils.data.DataLoader(range(99), num_workers=1))
    next(batches)
    torch.distributed.barrier()
    print("busy")
    time.sleep(600)

gradclinic.run_ranks(lambda rank: None)
if (bystander := os.fork()) == 0:  # inherits the launcher's pipes and outlives it
    os.read(0, 1)
    os._exit(0)
print(bystander, flush=True)
gradclinic.run_ranks(busy, timeout=None)
"""


def survivors(processes):
    def runs(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    patience = time.monotonic() + 20
    while (alive := list(filter(runs, processes))) and time.monotonic() < patience:
        time.sleep(0.02)
    return alive


def test_a_launcher_killed_with_sigkill_leaves_no_process_or_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("t")  # short, for the sake of Unix sockets' paths
    with subprocess.Popen(
        [sys.executable, "-c", BUSY_LAUNCHER],
        env={**os.environ, "TMPDIR": str(folder)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as launcher:
        try:
            bystander = int(launcher.stdout.readline())
            assert launcher.stdout.readline() == "[rank 0] busy\n"
            family = [p for p in psutil.Process(launcher.pid).children(recursive=True) if p.pid != bystander]
            assert len(family) == 5, "the server, two ranks and their two workers"
            assert list(folder.iterdir())
        finally:
            launcher.kill()
        assert survivors(family) == []
    assert list(folder.iterdir()) == []


def test_ranks_end_with_their_server_and_the_next_launch_gets_a_new_one():
    def report(rank):
        print(f"{os.getpid()}\n", end="")
        time.sleep(600)

    ranks = []

    def kill_server(output):
        ranks.append(psutil.Process(int(output.data)))
        if len(ranks) == 2:
            ranks[0].parent().send_signal(signal.SIGKILL)

    with pytest.raises(RuntimeError, match="the process that starts the ranks died"):
        launch(report, on_output=kill_server)
    assert survivors(ranks) == []
    assert run_ranks(lambda rank: rank) == [0, 1]


def test_what_a_rank_started_ends_with_it():
    def start(rank):
        return subprocess.Popen(["sleep", "600"]).pid

    assert survivors([psutil.Process(pid) for pid in run_ranks(start) if psutil.pid_exists(pid)]) == []


def test_launches_leave_no_descriptor_thread_port_or_child():
    server = psutil.Process(run_ranks(lambda rank: os.getppid())[0])

    def held():
        return psutil.Process().num_fds(), threading.active_count(), server.num_fds()

    before = held()
    for _ in range(4):
        launch(lambda rank: rank)
        launch(lambda rank: 1 / 0)
        launch(lambda rank: os._exit(1))
    assert all(now <= then for now, then in zip(held(), before, strict=True))
    assert (server.children(), server.net_connections()) == ([], [])
