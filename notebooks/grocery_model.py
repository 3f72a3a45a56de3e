"""A small TorchRec model for the task in `grocery`."""

from __future__ import annotations

import logging
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType

# torch 2.13 logs a warning about its own fx internals when the first KeyedJaggedTensor is made.
logging.getLogger("torch.fx._symbolic_trace").setLevel(logging.ERROR)

# A product has one row, whether it is the candidate or part of a history.
_FEATURES = {"household": ["household"], "store": ["store"], "product": ["product", "history"]}


class Recommender(nn.Module):
    """Scores a product by its dot product with the sum of household, store and mean history.

    `rows` is `Grocery.rows`. The weights depend on `seed` alone.
    """

    def __init__(self, rows: Mapping[str, int], dim: int = 32, seed: int = 0) -> None:
        super().__init__()
        tables = [
            EmbeddingBagConfig(
                name=table,
                num_embeddings=rows[table],
                embedding_dim=dim,
                feature_names=list(features),
                pooling=PoolingType.MEAN,
                weight_init_min=-0.05,
                weight_init_max=0.05,
            )
            for table, features in _FEATURES.items()
        ]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.ebc = EmbeddingBagCollection(tables)

    def forward(self, batch: KeyedJaggedTensor) -> Tensor:
        """A logit per example of an ordinary or a variable batch."""
        pooled = self.ebc(batch).to_dict()
        shopper = pooled["household"] + pooled["store"] + pooled["history"]
        return (shopper * pooled["product"]).sum(1)
