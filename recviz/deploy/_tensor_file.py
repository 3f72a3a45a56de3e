"""The safetensors file of a stream update or a pruned model, with its checksum."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping

import safetensors.torch
import torch
from torch import Tensor


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.reshape(-1).view(torch.uint8).numpy().data if tensor.numel() else memoryview(b"")


def digest(text: str, tensors: Mapping[str, Tensor]) -> str:
    """The SHA-256 of `text`, then of each tensor's bytes in the order of their names."""
    result = hashlib.sha256(text.encode())
    for key in sorted(tensors):
        result.update(_bytes_of(tensors[key]))
    return result.hexdigest()


def pieces(key: str, text: str, tensors: Mapping[str, Tensor]) -> list[bytes | memoryview]:
    """The file, in the tensors' own memory: safetensors would make two copies of them."""
    metadata = {key: text, "sha256": digest(text, tensors)}
    hollow = {name: tensor.new_empty(0) for name, tensor in tensors.items()}
    header, end = json.loads(safetensors.torch.save(hollow, metadata)[8:]), 0
    names = sorted(tensors, key=lambda name: -tensors[name].element_size())  # For alignment.
    for name in names:
        start, end = end, end + tensors[name].nbytes
        header[name].update(shape=list(tensors[name].shape), data_offsets=[start, end])
    head = json.dumps(header, separators=(",", ":")).encode()
    head += b" " * (-len(head) % 8)
    return [len(head).to_bytes(8, "little") + head, *(_bytes_of(tensors[name]) for name in names)]
