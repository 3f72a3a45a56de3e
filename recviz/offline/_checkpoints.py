"""Which matrices of a module, a state dict or a saved checkpoint are tables, and their names."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from recviz._storage import place
from recviz.model import WRAPPED, Table, Unreadable, discover
from recviz.offline._matrix import ON_META, SPREAD_OUT, Matrix, Piece, Read, in_memory
from recviz.offline._saved import FORMS, Found, Key, saved_at, tensors_in

# Where trainers keep the weights, the likeliest first.
_NESTS = ("state_dict", "model_state_dict", "model", "model_state", "module", "net", "network")
_OPTIMIZER = re.compile(r"opt(im(izer)?s?)?(_\w+)?", re.IGNORECASE)


class Checkpoint(NamedTuple):
    name: str
    # By table name.
    matrices: dict[str, Matrix]
    # Whether all of them are known to be embedding tables.
    is_sure: bool
    # Why some are not taken for tables.
    left_out: Mapping[str, str]
    # Those that were saved beside the model.
    beside: frozenset[str] = frozenset()

    @property
    def tables(self) -> list[str]:
        return [name for name in self.matrices if name not in self.left_out]


def _table_rows(table: Table) -> Read:
    return lambda start, stop: table.decode(
        table.read(torch.arange(start, stop, device="cpu"))
    ).cpu()


def _of_module(module: nn.Module) -> Checkpoint:
    found, matrices = discover(module), {}
    for table in found.tables:
        dtype, trouble = torch.float32, ""
        try:
            like = table.read(torch.arange(0, device="cpu"))
            dtype = like.dtype if like.is_floating_point() else dtype
            if like.is_meta:
                trouble = ON_META
        except Unreadable as error:
            trouble = str(error)
        stored = table.held if table.stored_rows is None else len(table.stored_rows)
        if stored * sum(stop - start for start, stop in table.columns) < table.rows * table.dim:
            trouble = SPREAD_OUT
        piece = Piece(0, 0, table.rows, table.dim, partial(_table_rows, table))
        matrices[table.name] = Matrix((table.rows, table.dim), dtype, [piece], trouble)
    for name, reason in found.unsupported.items():
        matrices[name] = Matrix((0, 0), torch.float32, (), f"it is a {reason}")
    return Checkpoint(type(module).__name__, matrices, True, {})


def _is_optimizer_state(key: Key) -> bool:
    parts = ".".join(key).split(".")
    return any(
        _OPTIMIZER.fullmatch(part)
        and parts[at + 1 :] not in ([], ["weight"])
        and (part.lower().startswith("optim") or "state" in parts[at + 1 :])
        for at, part in enumerate(parts)
    )


def _own_keys(found: Found) -> dict[Key, str]:
    """For the model's weights, their keys in its own state dict."""
    keys = {key: key for key in found if not _is_optimizer_state(key)}
    while True:
        inner = keys.values()
        nests = {key[0] for key in inner if len(key) > 1}
        sole = list(nests) if len(nests) == 1 and all(len(key) > 1 for key in inner) else []
        if (nest := next(iter([each for each in _NESTS if each in nests] + sole), None)) is None:
            break
        if nest not in _NESTS and all(key[1:] in (("weight",), ("bias",)) for key in inner):
            break
        keys = {whole: key[1:] for whole, key in keys.items() if key[0] == nest}
    names = {
        whole: [each for each in ".".join(key).split(".") if each not in WRAPPED]
        for whole, key in keys.items()
    }
    while names and all(parts[0] == "module" and parts[1:] for parts in names.values()):
        names = {key: parts[1:] for key, parts in names.items()}
    return {key: ".".join(parts) for key, parts in names.items()}


def _why_no_table(key: Key, name: str, found: Found) -> str:
    matrix = found[key]
    if _is_optimizer_state(key):
        return "as an optimizer's state"
    if len(matrix.shape) > 2:
        return "for having more than two dimensions"
    if not (matrix.dtype.is_floating_point or matrix.dtype in (torch.uint8, torch.int8)):
        return "for being quantized, or whole numbers"
    biased = tuple(part.replace("weight", "bias") for part in key)
    shape = found[biased].shape if biased in found else ()
    is_layer = len(shape) == 1 and shape[0] in matrix.shape and "emb" not in name.lower()
    return "as layers, for having a bias" if is_layer else ""


def open_checkpoint(source: Any, which: str, allow_pickle: bool) -> Checkpoint:
    if isinstance(source, nn.Module):
        return _of_module(source)
    if isinstance(source, (str, os.PathLike)):
        found, where = saved_at(place(source), allow_pickle), os.fspath(source)
        # A URL may hold a password or a token.
        title = re.sub(r"(?<=://)[^/]*@|\?.*", "", where) if "://" in where else where
    elif isinstance(source, (Mapping, Tensor)):
        found, where = {key: in_memory(value) for key, value in tensors_in(source)}, f"`{which}`"
        title = "a tensor" if isinstance(source, Tensor) else "a state dict"
    else:
        raise TypeError(f"`{which}` is a {type(source).__name__}. Give {FORMS}.")
    own, matrices, left_out, beside = _own_keys(found), {}, {}, set()
    for key in (key for key in {**own, **found} if len(found[key].shape) > 1):
        name = own.get(key, ".".join(key))
        name = "embedding" if name in ("", "weight") else name.removesuffix(".weight")
        while name in matrices:
            name += " (other)"
        matrices[name] = found[key]
        if key not in own:
            beside.add(name)
        if reason := _why_no_table(key, name, found):
            left_out[name] = reason
    if not matrices:
        raise ValueError(f"{where} holds no matrix of weights. Give {FORMS}.")
    return Checkpoint(title, matrices, False, left_out, frozenset(beside))
