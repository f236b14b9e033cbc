"""Stand-ins for Windows and macOS, where ranks are spawned."""

import json

# torch itself needs these names on Linux, so they go just before gradclinic's modules look for them.
WINDOWS = """
import os, signal, sys, torch.distributed as dist
for module, name in (os, "fork"), (os, "killpg"), (os, "setpgid"), (signal, "SIGUSR2"):
    vars(module).pop(name, None)

def store_without_libuv(*args, use_libuv=True, store=dist.TCPStore, **kwargs):
    if use_libuv:
        raise dist.DistStoreError("this build has no libuv")
    return store(*args, use_libuv=False, **kwargs)

if sys.modules["torch"].__version__ < "2.16":  # later releases have no other store
    dist.TCPStore = sys.modules["torch.distributed.rendezvous"].TCPStore = store_without_libuv
"""

PROGRAM = """
import json, sys, psutil, torch, torch.distributed as dist
from gradclinic.ranks import RankError, launch, post

def mixed(rank):
    dist.all_reduce(total := torch.tensor(rank + 1))
    post([total.item(), "ranks.worker" in psutil.Process().cmdline()[2], "torch._dynamo" in sys.modules])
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

# `os.fork` exists, and a forked process aborts in backward.
MACOS = """
import os, sys, psutil, sysconfig, torch
sysconfig.get_config_vars()
sys.platform = "darwin"
os.register_at_fork(after_in_child=lambda: setattr(torch.Tensor, "backward", lambda self: os.abort()))
"""


def test_without_fork_or_libuv_ranks_run_report_and_are_stopped(run_elsewhere):
    printed, report = run_elsewhere(WINDOWS, PROGRAM).splitlines()
    assert printed == "[rank 1] waiting"
    assert json.loads(report) == [
        [0, None],
        [[[3, True, True]]] * 2,  # what DDP imports is there before the timeout starts to count
        "timed out after 2 s\n  rank 0 had finished\n  rank 1 at program.py, line 10: dist.barrier()",
        1,
    ]


def test_on_macos_no_rank_is_forked(run_elsewhere):
    program = (
        "import gradclinic, torch\n"
        "def step(rank): return torch.ones(1, requires_grad=True).backward() or 'done'\n"
        "print(gradclinic.run_ranks(step, 1, backend='gloo'))"
    )
    assert run_elsewhere(MACOS, program) == "['done']\n"
