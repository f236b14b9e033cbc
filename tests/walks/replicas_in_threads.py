"""A kernel's startup file, under which the stand-in replicas run as those on real GPUs do.

As in torch.nn.parallel.parallel_apply, each of several replicas has a thread of its own, and its error
comes back inside a longer message. Real threads race; here the last replica always finishes first.
"""

import threading

import torch
from torch._utils import ExceptionWrapper

import gradclinic


def _apply_in_threads(self, replicas, inputs, kwargs):
    results = [None] * len(replicas)
    grad_enabled = torch.is_grad_enabled()

    def work(index):
        torch.set_grad_enabled(grad_enabled)
        try:
            results[index] = replicas[index](*inputs[index], **kwargs[index])
        except Exception:
            results[index] = ExceptionWrapper(where=f"in replica {index} on device {index}")

    if len(replicas) == 1:
        work(0)
    else:
        for index in reversed(range(len(replicas))):
            thread = threading.Thread(target=work, args=(index,))
            thread.start()
            thread.join()
    for result in results:
        if isinstance(result, ExceptionWrapper):
            result.reraise()
    return results


gradclinic.DataParallel.parallel_apply = _apply_in_threads
