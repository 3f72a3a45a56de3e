"""A stand-in for a CUDA device, on which real values are computed by the CPU.

Tensors that are `put` there, and all that is computed from them, say that they are not on the CPU.
An asynchronous copy to the host holds rubbish until its event is done. Calls that would make the
host wait for a real device are listed in `waits`.
"""

import threading
import time
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

WAITING = {
    *("item", "tolist", "cpu", "numpy", "__dlpack__", "__int__", "__bool__", "__float__"),
    *("__index__", "nonzero", "unique", "unique_consecutive", "bincount", "masked_select"),
}
# What only describes a tensor, or views it.
FREE = {
    *("__get__", "__len__", "dim", "size", "numel", "stride", "element_size", "data_ptr"),
    *("detach", "view", "flatten", "is_contiguous", "is_floating_point", "split", "unbind"),
    *("untyped_storage", "storage_offset", "as_strided", "split_with_sizes"),
}


def is_on_device(value):
    return getattr(value, "_on_device", False) if isinstance(value, torch.Tensor) else False


class Stream:
    device = None

    def __init__(self, owner):
        self.record_event, self.followed = owner.record_event, []

    def wait_stream(self, other):
        self.followed.append(other)


class Device(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.waits, self.operations, self._copies = [], 0, {}
        # Seconds from recording an event until it is done.
        self.stream, self.delay = Stream(self), 0.003

    def put(self, value):
        """A tensor, or a module's parameters."""
        for tensor in (
            [*value.parameters(), *value.buffers()]
            if isinstance(value, torch.nn.Module)
            else [value]
        ):
            tensor._on_device = True
        return value

    def record_event(self):
        copies, due = list(self._copies), time.monotonic() + self.delay

        def query():
            if time.monotonic() < due:
                return False
            for key in copies:
                if copy := self._copies.pop(key, None):
                    copy[0].copy_(copy[1])
            return True

        return SimpleNamespace(query=query)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        inputs = tree_leaves((args, kwargs))
        if name == "pin_memory":
            args[0]._pinned = True
            return args[0]
        if name == "to" and getattr(args[0], "_pinned", False):
            self.operations += 1
            return self.put(args[0].clone())
        if not any(map(is_on_device, inputs)):
            return function(*args, **kwargs)
        slices = name == "__getitem__" and not any(map(torch.is_tensor, inputs[1:]))
        self.operations += name not in FREE and not slices
        to_host = name == "cpu" or (name == "to" and any(v == "cpu" for v in inputs[1:]))
        if to_host and kwargs.get("non_blocking"):
            host = torch.full_like(args[0], 77)
            self._copies[object()] = host, args[0].detach().clone()
            return host
        masks = name == "__getitem__" and getattr(args[1], "dtype", None) is torch.bool
        if to_host or masks or name in WAITING or (name == "copy_" and not is_on_device(args[0])):
            self.waits.append(name)
        result = function(*args, **kwargs)
        if to_host:
            return result.clone()
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and name != "copy_":
                tensor._on_device = True
        return result


def _sleep(device, trainer, seconds, sleep=time.sleep):
    if threading.current_thread() is trainer:
        device.waits.append("event")
    sleep(seconds)


@contextmanager
def simulated():
    with (
        Device() as device,
        mock.patch.object(time, "sleep", partial(_sleep, device, threading.current_thread())),
        mock.patch.object(torch.Tensor, "record_stream", lambda own, stream: None),
        mock.patch.object(torch.Tensor, "is_cuda", property(is_on_device)),
        mock.patch.object(torch.Tensor, "is_cpu", property(lambda own: not is_on_device(own))),
        mock.patch.object(torch.cuda, "current_stream", lambda _=None: device.stream),
        mock.patch.object(torch.cuda, "synchronize", lambda _=None: device.waits.append("all")),
    ):
        yield device
