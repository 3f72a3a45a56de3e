"""TorchRec batches: from polars, to and from a variable batch per feature, and through pytrees.

## Where TorchRec accepts a variable batch

With TorchRec 1.8 on a CPU; a GPU may differ. Give a module that does not accept one `expand(kjt)`.

- **`EmbeddingBagCollection`, unsharded**: Same outputs and gradients: sum, mean and weighted.
- **Sharded table-wise or column-wise, fused kernel**: Same outputs and updated weights, also where
  ranks have different strides.
- **The same, after an ordinary first batch**: Raises `variable batch dist is not initialized`.
  Start with a variable batch; both kinds then work.
- **Sharded row-wise, fused kernel**: Works on one rank; fails on two with unequal batches.
- **Sharded data-parallel, or with the dense kernel**: Raises.
- **Sharded, with FP32 and FP16 tables in one lookup**: Raises.
- **Unsharded feature-processed, fused or quantized collection**: Raises a shape error.
- **`EmbeddingCollection`, unsharded**: **Ignores `inverse_indices`**: the output stays
  deduplicated.
- **`EmbeddingCollection`, sharded table-wise**: Right outputs, but **the weights silently never
  update**.

## What `dedup` costs

`dedup` handles all features at once, in a fixed number of tensor operations: a few passes over the
ids and one sort of a hash per bag. On a GPU it waits for the device, since the sizes of its results
depend on the data.

Fewer lookups need not mean a faster step. An unsharded `EmbeddingBagCollection` copies pooled rows
back to examples with FBGEMM's `group_index_select_dim0`, whose CPU backward pass makes separate
tensor calls for every example of every feature. That is the largest part of a training step in the
quickstart. Time your own step both ways.

A tracker counts lookups as performed, so a row's `count` falls with `dedup`. `mean_stride` and
`mean_batch_size` in `run.features()` show by how much the batches shrank.
"""

from recviz._stack import require_torchrec

require_torchrec()

from recviz.sparse._frames import to_kjt  # noqa: E402
from recviz.sparse._stride import keep_stride  # noqa: E402
from recviz.sparse._variable import dedup, expand  # noqa: E402

__all__ = ["dedup", "expand", "keep_stride", "to_kjt"]
