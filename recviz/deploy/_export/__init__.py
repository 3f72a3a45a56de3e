"""`torch.export` with each embedding collection as one operator, and the way back.

```
recviz::embedding_bag_collection(str config, Tensor[] state, str keys, Tensor values,
    Tensor lengths, Tensor? weights, Tensor? strides, Tensor? inverse) -> Tensor
```

`keys` is a JSON list. The result is float32 `[examples, sum of widths]`. `config` is a JSON object:

- `format`, `version`: `"recviz.collection"`, `1`. Another format or a newer version is a
  `ValueError`.
- `paths`: The collection's names in the model; `""` is the root.
- `tables`, `is_weighted`: Each `EmbeddingBagConfig`'s fields, with enums by name.
- `processors`: Null, `{"collection": p}` or `{"by_feature": {feature: p}}`; `p` has `class`,
  `kwargs`, `training`.
- `state`: The name and shape of each tensor in `state`, in order.
- `outputs`, `widths`: The keys and widths of the result's columns.

The signature names a plain KJT argument `recviz.deploy.ordinary_batch`, which is how
`program.module()` knows to refuse a variable one. A file that has TorchRec's own name there loads
too, but unrestored it may misread a hand-built variable batch: restore it, or export it again.

recviz only looks a stored class name up among those registered; it imports and unpickles nothing.
It also drops the example inputs, which torch would pickle, so its files load without
`weights_only=False` unless the model holds tensor subclasses or script objects. `torch.export.load`
itself will unpickle a file made by other means: load only files that you trust.
"""

from recviz._stack import require_torchrec

require_torchrec()

from recviz.deploy._export._config import register_processor  # noqa: E402
from recviz.deploy._export._restore import restore  # noqa: E402
from recviz.deploy._export._trace import export  # noqa: E402

__all__ = ["export", "register_processor", "restore"]
