"""Live views of what a model's embedding tables are doing.

Start with `recviz.track(model)`, or `%load_ext recviz` and `%recviz model` in a notebook.

- **table**: Named by its `state_dict` key less `.weight`, such as `sparse.embedding_bags.item`, or
  by any unambiguous dotted suffix, such as `item`. DDP, `DistributedModelParallel` and
  `torch.compile` add no prefix. A bare module as the model is `embedding`; an FBGEMM table is
  `<module>.<table name or index>`. Tied weights are one table, under the first name.
- **feature**: A key of a `KeyedJaggedTensor`. For other modules, the table's name, with `[0]`,
  `[1]`… where several features of an FBGEMM module share it.
- **row**: The global row, whatever the sharding. Where ids are remapped, the slot.
- **step**: One call of the model, in training or evaluation, from 0. Other loops are understood
  too.
- **count**: Lookups of a row as performed, in training mode; `eval_count` in eval mode. A variable
  batch counts after deduplication. Column shards and checkpoint replays count once. `padding_idx`
  and out-of-range ids are counted apart.
- **bag**: One example's ids for one feature. For `nn.Embedding`, one entry along the input's first
  axis.
- **stride**: A feature's number of bags in one batch. It differs between features only in a
  variable batch.
- **length**: Ids in one bag, without padding.
- **duplication**: A feature's bags ÷ its distinct bags within a batch: what a variable batch would
  save.
- **drift**: L2 distance of a row from its value when tracking began, or was resumed; in a table too
  large to copy, from its value at some time up to its first lookup. Null where not measured.
- **checkpoint**: A step after which the weights of a bounded set of rows are read. There are up to
  eight each time the run doubles.
- **heavy**: Among a table's 256 hottest rows, with at least 16 lookups.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from recviz._errors import RecvizWarning
    from recviz.analysis._prune import PrunePlan
    from recviz.analysis._run import Run, load
    from recviz.deltas._modes import TrackingMode
    from recviz.deltas._tracker import ModelDeltaTracker
    from recviz.deltas._windows import DeltaRows
    from recviz.deploy._ablate import ablate
    from recviz.offline._diff import Changes, diff
    from recviz.offline._profile import profile
    from recviz.tracker._tracker import Tracker, track
    from recviz.view._selection import selection
    from recviz.view._show import show
    from recviz.view._worth import Worth

__version__ = "0.1.0"
__all__ = [
    "Changes",
    "DeltaRows",
    "ModelDeltaTracker",
    "PrunePlan",
    "RecvizWarning",
    "Run",
    "Tracker",
    "TrackingMode",
    "Worth",
    "ablate",
    "diff",
    "load",
    "profile",
    "selection",
    "show",
    "track",
]

# Loaded on first use, so that importing recviz costs nothing and needs no torch.
_HOMES = {
    "Changes": "recviz.offline._diff",
    "DeltaRows": "recviz.deltas._windows",
    "ModelDeltaTracker": "recviz.deltas._tracker",
    "PrunePlan": "recviz.analysis._prune",
    "RecvizWarning": "recviz._errors",
    "Run": "recviz.analysis._run",
    "Tracker": "recviz.tracker._tracker",
    "TrackingMode": "recviz.deltas._modes",
    "Worth": "recviz.view._worth",
    "ablate": "recviz.deploy._ablate",
    "diff": "recviz.offline._diff",
    "load": "recviz.analysis._run",
    "profile": "recviz.offline._profile",
    "selection": "recviz.view._selection",
    "show": "recviz.view._show",
    "track": "recviz.tracker._tracker",
}
_SUBPACKAGES = ("callbacks", "deploy", "sparse")


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return import_module(f"recviz.{name}")
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'recviz' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_SUBPACKAGES]


def load_ipython_extension(shell: Any) -> None:
    """Register `%recviz`; IPython calls this on `%load_ext recviz`."""
    import_module("recviz._ext.magic").load(shell)


def unload_ipython_extension(shell: Any) -> None:
    """Detach what `%recviz` attached; IPython calls this on `%unload_ext` and `%reload_ext`."""
    import_module("recviz._ext.magic").unload(shell)
