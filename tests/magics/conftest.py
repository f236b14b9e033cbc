"""A real Jupyter kernel for each file of tests, and a way to run cells in it."""

import re
from dataclasses import dataclass

import pytest
from jupyter_client.manager import start_new_kernel

SETUP = """\
%load_ext gradclinic
import pickle, threading, time, warnings, torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
"""
TITLE = "2 ranks, gloo on the CPU\n"


@dataclass
class Ran:
    messages: list

    def of(self, kind):
        return [message["content"] for message in self.messages if message["msg_type"] == kind]

    def stream(self, name):
        return "".join(content["text"] for content in self.of("stream") if content["name"] == name)

    @property
    def out(self):
        assert self.of("error") == []
        return self.stream("stdout").removeprefix(TITLE)

    @property
    def error(self):
        [error] = self.of("error")
        return f"{error['ename']}: {error['evalue']}"

    @property
    def traceback(self):
        return re.sub(r"\x1b\[\d+m", "", "\n".join(self.of("error")[0]["traceback"]))


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    manager, client = start_new_kernel(cwd=tmp_path_factory.mktemp("kernel"))
    try:
        assert client.execute_interactive(SETUP, timeout=120)["content"]["status"] == "ok"
        yield manager, client
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.fixture
def run(kernel):
    def run(source, watch=lambda message: None):
        messages = []

        def hook(message):
            messages.append(message)
            watch(message)

        kernel[1].execute_interactive(source, output_hook=hook, timeout=120, stop_on_error=False)
        return Ran(messages)

    return run
