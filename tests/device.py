"""A stand-in for CUDA devices, on which real values are computed by the CPU.

Tensors that are `put` on one, and all that is computed from them, report that device, and refuse to
mix with another's. An asynchronous copy reaches the host only when its event is done. Calls that
would make the host wait are listed in `waits`. Once it has `failed`, every call raises.
"""

import threading
import time
import weakref
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")
ASSERTED = "CUDA error: device-side assert triggered"
WAITING = {
    *("item", "tolist", "__int__", "__bool__", "__float__", "__index__", "equal"),
    *("nonzero", "unique", "unique_consecutive", "bincount", "masked_select"),
}
# What only describes a tensor, or views it.
FREE = {
    *("__get__", "__len__", "dim", "size", "numel", "stride", "element_size", "data_ptr"),
    *("detach", "view", "flatten", "is_contiguous", "is_floating_point", "split", "unbind"),
    *("untyped_storage", "storage_offset", "as_strided", "split_with_sizes", "register_hook"),
}


def place_of(tensor):
    return vars(tensor).get("_place", CPU)


def _named(value):
    """The device that an argument names, if it does."""
    is_name = isinstance(value, str) and value.startswith(("cpu", "cuda"))
    if not (is_name or isinstance(value, torch.device)):
        return None
    place = torch.device(value)
    return torch.device("cuda", place.index or 0) if place.type == "cuda" else place


def _tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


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
        # The addresses of pinned buffers, and of those that a copy has used.
        self._pinned, self._copied = set(), set()
        # Seconds from recording an event until it is done.
        self.stream, self.delay = Stream(self), 0.003
        # Whether a kernel has met a bad id, whether the host has learnt of that, and how many
        # used pinned buffers have been freed since, each of which would abort the process.
        self._has_asserted = self.failed = False
        self.aborts = 0

    def put(self, value, place="cuda:0"):
        """A tensor, or a module's parameters."""
        is_module = isinstance(value, torch.nn.Module)
        for tensor in [*value.parameters(), *value.buffers()] if is_module else [value]:
            vars(tensor)["_place"] = torch.device(place)
        return value

    def check(self):
        if self.failed:
            raise RuntimeError(ASSERTED)

    def synchronize(self, _place=None):
        self.waits.append("all")
        self._deliver(list(self._copies))
        self.failed |= self._has_asserted
        self.check()

    def _deliver(self, keys):
        for key in keys:
            if copy := self._copies.pop(key, None):
                copy[0].copy_(copy[1])

    def record_event(self):
        self.check()
        copies, due = list(self._copies), time.monotonic() + self.delay
        is_reached = not self._has_asserted

        def query():
            self.check()
            if time.monotonic() < due or not is_reached:
                return False
            self._deliver(copies)
            return True

        return SimpleNamespace(query=query)

    def _pin(self, tensor):
        pinned = tensor.clone()
        self._pinned.add(pinned.untyped_storage().data_ptr())
        weakref.finalize(pinned, self._freed, pinned.data_ptr()).atexit = False
        return pinned

    def _freed(self, address):
        self.aborts += self.failed and address in self._copied
        self._copied.discard(address)

    def _to_host(self, host, source):
        """Nothing that is queued behind a failed kernel runs."""
        self._copied.add(host.data_ptr())
        if not self._has_asserted:
            self._copies[object()] = host, source.detach().clone()
        return host

    def _move(self, tensor, target, dtype, is_asynchronous):
        self.check()
        self.operations += 1
        if target == CPU and is_asynchronous:
            return self._to_host(self._pin(torch.full_like(tensor, 77)), tensor)
        is_pinned = tensor.untyped_storage().data_ptr() in self._pinned
        self._copied.add(tensor.data_ptr())
        if CPU in (target, place_of(tensor)) and not (is_asynchronous and is_pinned):
            self.waits += ["copy"] * bool(tensor.numel())
        return self.put(tensor.to(dtype or tensor.dtype, copy=True), target)

    def _place_of_result(self, name, args, tensors):
        if name in ("__getitem__", "__setitem__"):
            place, indices = place_of(args[0]), _tensors(args[1])
            if any(place_of(index) not in (CPU, place) for index in indices):
                raise RuntimeError("indices should be on the CPU or on the indexed tensor's device")
            if any(i.dtype is torch.bool or (place_of(i) == CPU and i.dim()) for i in indices):
                self.waits.append("index")
            tensors = [args[0], *_tensors(args[2:])] if indices else [args[0]]
        places = {place_of(each) for each in tensors if place_of(each) != CPU or each.dim()}
        if "codegen" in name or "bounds_check" in name:  # FBGEMM's take tensors of the host too.
            places.discard(CPU)
        if len(places) > 1 and name != "copy_":
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
        return place_of(args[0]) if name == "copy_" else next(iter(places), CPU)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "pin_memory":
            return self._pin(args[0])
        if name == "__get__" and function.__self__.__name__ == "device":
            return vars(args[0]).get("_place") or function(*args)
        target = _named(kwargs.get("device"))
        if name in ("to", "cpu"):
            target = CPU if name == "cpu" else target or next(filter(None, map(_named, args)), None)
            if target and target.type != "meta" and target != place_of(args[0]):
                dtype = next((a for a in args if isinstance(a, torch.dtype)), kwargs.get("dtype"))
                return self._move(args[0], target, dtype, kwargs.get("non_blocking"))
            args = tuple(CPU if _named(a) and _named(a).type == "cuda" else a for a in args)
        tensors = _tensors((args, kwargs))
        if target and target.type == "cuda" and "device" in kwargs:
            kwargs["device"] = CPU
            self.waits += ["copy"] * (name in ("tensor", "as_tensor"))
        elif all(place_of(each) == CPU for each in tensors):
            return function(*args, **kwargs)
        if name not in FREE and (name != "__getitem__" or tensors[1:]):
            self.check()
            self.operations += 1
        if name in ("numpy", "__dlpack__", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name == "copy_" and place_of(args[0]) == CPU and kwargs.get("non_blocking"):
            return self._to_host(*args)
        place = target or self._place_of_result(name, args, tensors)
        if name in WAITING or (name == "copy_" and CPU in map(place_of, tensors)):
            self.waits.append(name)
        try:
            result = function(*args, **kwargs)
        except IndexError:
            if name != "embedding":
                raise
            self._deliver(list(self._copies))
            self._has_asserted, result = True, function(args[0] * 0, *args[1:], **kwargs)
        for tensor in _tensors(result) if place != CPU else ():
            self.put(tensor, place)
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
        mock.patch.object(torch.Tensor, "record_stream", lambda tensor, stream: None),
        mock.patch.object(torch.Tensor, "is_cuda", property(lambda t: place_of(t) != CPU)),
        mock.patch.object(torch.Tensor, "is_cpu", property(lambda t: place_of(t) == CPU)),
        mock.patch.object(torch.cuda, "current_stream", lambda _=None: device.stream),
        mock.patch.object(torch.cuda, "synchronize", device.synchronize),
    ):
        yield device
