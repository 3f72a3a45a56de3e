"""Lookups by `F.embedding`, `F.embedding_bag` and indexing, for `functional=True`."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from recviz.model._adapters._base import Call, Found, Matrix, argument
from recviz.model._adapters._torch import ModuleTable, SubclassSource

_HOLDERS = (
    nn.Module,
    nn.ParameterList,
    nn.ParameterDict,
    nn.ModuleList,
    nn.ModuleDict,
    nn.Sequential,
)


class FunctionSource(SubclassSource):
    """Lookups by torch's functions, outside any call of the table's own module."""

    is_rare = True

    def __init__(self, table: ModuleTable) -> None:
        super().__init__(table.module, table, table.name)

    def read_function(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Call | None:
        if function is functional.embedding or function is functional.embedding_bag:
            padding = argument(
                args, kwargs, 2 if function is functional.embedding else 10, "padding_idx"
            )
            self.padding = None if padding is None else padding % self.tables[0].rows
        return super().read_function(function, args, kwargs)

    def _is_weight(self, value: Any) -> bool:
        return True

    def _is_table(self, weight: Tensor) -> bool:
        return True


def add_functions(found: Found) -> None:
    """Give every plain table, and every matrix that may be one, a source for functions."""
    for matrix in filter(_may_be_table, found.matrices):
        if id(matrix.values) not in found.owners:
            table = ModuleTable(matrix.name, matrix.module, matrix.attribute)
            table.hidden, found.owners[id(matrix.values)] = True, table
            found.tables.append(table)
    found.sources += [FunctionSource(t) for t in found.tables if type(t) is ModuleTable]


def _may_be_table(matrix: Matrix) -> bool:
    """torch's own layers would take up `memory` for nothing."""
    holder, values = matrix.module, matrix.values
    is_layer = type(holder).__module__.startswith("torch.nn.") and type(holder) not in _HOLDERS
    return type(values) in (Tensor, nn.Parameter) and values.numel() > 0 and not is_layer
