"""What code that was written for TorchRec's tracker asks of one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from recviz.model import Found


class TorchRecNames:
    per_consumer_batch_idx: dict[str, int]
    """For each consumer, the `curr_batch_idx` that follows its last read, or -1."""

    def __init__(self, found: Found, consumers: list[str]) -> None:
        self._names: Mapping[str, list[str]] = {table.name: table.aliases for table in found.tables}
        self._features = {
            table.name: [feature for feature, fed in found.feeds.items() if table in fed]
            for table in found.tables
        }
        self.per_consumer_batch_idx = dict.fromkeys(consumers, -1)

    def _parts(self) -> Any:
        raise NotImplementedError

    @property
    def curr_batch_idx(self) -> int:
        """How often `step()` was called, or until it has been, the model."""
        return int(self._parts()[2].batches)

    @property
    def table_to_fqn(self) -> dict[str, str]:
        """Each tracked table's full name, by its last part. Of two with the same, the later."""
        return {name.rpartition(".")[2]: name for name in self._names}

    @property
    def feature_to_fqn(self) -> dict[str, str]:
        """The first tracked table that each feature feeds."""
        tables = reversed(self._features.items())
        return {feature: table for table, features in tables for feature in features}

    def fqn_to_feature_names(self) -> dict[str, list[str]]:
        """The features that feed each tracked table."""
        return {table: list(features) for table, features in self._features.items()}

    def get_tracked_modules(self) -> dict[str, nn.Module]:
        """The modules that hold tracked tables, by name."""
        found = self._parts()[0]
        holders = found.holders()
        return {path or "embedding": own for path, own in found.modules.items() if own in holders}

    tracked_modules = property(get_tracked_modules)

    def compact(self, start_idx: int = 0, end_idx: int = 0) -> None:
        """Changes nothing, as each row is always stored once."""

    def trigger_compaction(self) -> None:
        """Changes nothing, as each row is always stored once."""
