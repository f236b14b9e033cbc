"""Tell whether a tensor's values have changed, or differ between ranks, without keeping a copy."""

import hashlib

import torch


def fingerprint(tensor: torch.Tensor | None) -> str:
    """A digest of the tensor's values; empty if it has none that can be read in one piece."""
    if tensor is None or tensor.is_meta or tensor.is_nested:
        return ""
    values = tensor.detach().to_dense().flatten().cpu().clone(memory_format=torch.contiguous_format)
    return hashlib.sha256(values.view(torch.uint8).numpy().tobytes()).hexdigest()
