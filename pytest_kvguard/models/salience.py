"""Makes a sparse model's indexer favour the tokens that attention weighs most, as training would.

fp8 rounding swaps tokens at the edge of the top-k. With random weights those count as much as any other,
and the swaps drown a real fault. Here each token has a salience that both follow.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Weights = dict[str, NDArray[np.float32]]

EMBEDDINGS = "model.embed_tokens.weight"
_SALIENCE, _CONSTANT = 0, 1  # two hidden dimensions that no layer writes


def align_indexer(weights: Weights, config: dict[str, Any], random: np.random.RandomState) -> None:
    """In place, on weights with DeepSeek-V3.2's names."""
    vocabulary = len(weights[EMBEDDINGS])
    weights[EMBEDDINGS][:, _SALIENCE] = -np.log((random.permutation(vocabulary) + 8) / vocabulary)
    weights[EMBEDDINGS][:, _CONSTANT] = 2
    for name, values in weights.items():
        if name.removesuffix(".weight").endswith(("o_proj", "down_proj")):
            values[..., [_SALIENCE, _CONSTANT], :] = 0
    for layer in range(config["num_hidden_layers"]):
        prefix = f"model.layers.{layer}.self_attn."
        own = {name.removeprefix(prefix): values for name, values in weights.items() if prefix in name}
        _attend_by_salience(own, config["num_attention_heads"])
        if "indexer.wk.weight" in own:  # a layer may borrow the choice of the one before
            _index_by_salience(own, config["index_n_heads"])


def _attend_by_salience(own: Weights, heads: int) -> None:
    _route(own["kv_a_proj_with_mqa.weight"][0], _SALIENCE, 2)
    _route(own["q_a_proj.weight"][0], _CONSTANT, 2)
    for name, gain in (("kv_b_proj.weight", 2), ("q_b_proj.weight", 1.5)):
        own[name][:, 0] = 0
        _route(_by_head(own[name], heads)[:, 0], 0, gain)


def _index_by_salience(own: Weights, heads: int) -> None:
    _route(own["indexer.wk.weight"][-1], _SALIENCE, 1.5)
    own["indexer.k_norm.bias"][-1] = 1
    own["indexer.wq_b.weight"] *= 0.1
    _route(_by_head(own["indexer.wq_b.weight"], heads)[:, -1], 0, 1)
    _route(own["indexer.weights_proj.weight"], _CONSTANT, 1)


def _by_head(projection: NDArray[np.float32], heads: int) -> NDArray[np.float32]:
    return projection.reshape(heads, -1, projection.shape[-1])


def _route(rows: NDArray[np.float32], source: int, gain: float) -> None:
    rows[...] = 0
    rows[..., source] = gain
