"""The path for systems that cannot fork, on a Python stripped of what Windows lacks."""

import json
import os
import subprocess
import sys

# torch itself needs these names on Linux, so they go just before gradclinic's modules look for them.
SITECUSTOMIZE = """
import os, signal, torch.distributed
del os.fork, os.killpg, os.setpgid, signal.SIGUSR2
"""

PROGRAM = """
import json, os, time, psutil, torch, torch.distributed as dist
from gradclinic.ranks import RankError, launch, post

def mixed(rank):
    dist.all_reduce(total := torch.tensor(rank + 1))
    post([total.item(), "ranks.worker" in psutil.Process().cmdline()[2]])
    if rank == 1:
        print("waiting")
        dist.barrier()
    return rank

result = launch(mixed, timeout=2, backend="gloo")
try:
    result.raise_failure()
except RankError as error:
    print(json.dumps([result.values, result.posts, str(error), len(psutil.Process().children(True))]))
"""


def test_spawned_ranks_run_report_and_are_stopped(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SITECUSTOMIZE)
    (tmp_path / "program.py").write_text(PROGRAM)
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    done = subprocess.run([sys.executable, tmp_path / "program.py"], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    printed, report = done.stdout.decode().splitlines()
    assert printed == "[rank 1] waiting"
    assert json.loads(report) == [
        [0, None],
        [[[3, True]], [[3, True]]],
        "timed out after 2 s\n  rank 0 had finished\n  rank 1 at program.py, line 10: dist.barrier()",
        1,
    ]
