"""The private torch names that `gradclinic.ranks` depends on."""

import contextlib
import dataclasses
import importlib
import os
from typing import Any


def import_what_ddp_imports() -> None:
    """Load the modules that the first DDP wrapper or optimizer would spend seconds importing."""
    users_cache = "TORCHINDUCTOR_CACHE_DIR" in os.environ
    importlib.import_module("torch._dynamo")
    if not users_cache:
        # The import makes an empty cache folder among the temporary files; torch makes it again if needed.
        with contextlib.suppress(KeyError, OSError):
            os.rmdir(os.environ["TORCHINDUCTOR_CACHE_DIR"])


def live_process_groups() -> list[Any]:
    """Every process group of this process, the default one included."""
    from torch.distributed.distributed_c10d import _world

    return list(_world.pg_map)


def print_options() -> dict[str, Any]:
    """The keyword arguments that make `torch.set_printoptions` restore the present options."""
    from torch._tensor_str import PRINT_OPTS

    return dataclasses.asdict(PRINT_OPTS)
