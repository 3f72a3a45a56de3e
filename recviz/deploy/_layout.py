"""A model as its tables' modules and all its other tensors, for saving and for filling."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from recviz import _storage
from recviz._errors import warn
from recviz._names import listing
from recviz.model import Place, walk


def has_extra_state(module: nn.Module) -> bool:
    return type(module).get_extra_state is not nn.Module.get_extra_state


@dataclass
class ModelLayout:
    collections: list[Place] = field(default_factory=list)
    # Every other module, and its tensors by name: those in `state_dict`, and those left out of it.
    others: list[Place] = field(default_factory=list)
    dense: dict[str, Tensor] = field(default_factory=dict)
    transient: dict[str, Tensor] = field(default_factory=dict)

    def warn_of_extra_state(self) -> None:
        for place in self.others:
            if has_extra_state(place.module):
                warn(
                    f"The extra state of {place.path or 'the model'!r} is not saved. "
                    "Set it yourself."
                )

    def check_can_be_filled(self) -> None:
        for place in self.others:
            for name, value in vars(place.module).items():
                if isinstance(value, Tensor) and value.is_meta:
                    raise ValueError(
                        f"{place.below(name)!r} is on the meta device, and is neither a parameter "
                        "nor a buffer, so no file will fill it. Make it one with `register_buffer`."
                    )


def divide(model: nn.Module, is_collection: Callable[[Any], object]) -> ModelLayout:
    layout = ModelLayout()
    for place in walk(model, lambda place, _: not is_collection(place.module)):
        module = place.module
        if is_collection(module):
            layout.collections.append(place)
            continue
        layout.others.append(place)
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None:
                transient = name in module._non_persistent_buffers_set
                (layout.transient if transient else layout.dense)[place.below(name)] = tensor
    return layout


def saved_copy(name: str, tensor: Tensor) -> Tensor:
    if tensor.is_meta or type(tensor.detach()) is not Tensor or tensor.layout != torch.strided:
        raise ValueError(
            f"{name!r} is on the meta device, distributed or sparse, so it cannot be saved. "
            "Pass a model that holds it as an ordinary tensor."
        )
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def check_fit(
    path: _storage.Place, found: dict[str, str], wanted: dict[str, str], mend: str
) -> None:
    problems = [
        f"{name!r} is {found[name]} in the file and {wanted[name]} in the model"
        for name in wanted
        if found.get(name, wanted[name]) != wanted[name]
    ][:3]
    for owner, these, other in (("file", found, wanted), ("model", wanted, found)):
        if extra := [name for name in these if name not in other]:
            problems.append(f"only the {owner} has {listing(extra)}")
    if problems:
        raise ValueError(
            f"{path} was made for other shapes: {'; '.join(problems)}. {mend} Nothing was loaded."
        )
