"""The checksum that stream updates and pruned models both store as `sha256`."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping

import torch
from torch import Tensor


def digest(text: str, tensors: Mapping[str, Tensor]) -> str:
    """The SHA-256 of `text`, then of each tensor's bytes in the order of their names."""
    result = hashlib.sha256(text.encode())
    for key in sorted(tensors):
        if tensors[key].numel():
            result.update(tensors[key].reshape(-1).view(torch.uint8).numpy().data)
    return result.hexdigest()
