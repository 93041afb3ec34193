"""The few models that the general shrinker does not suit, by `model_type`."""

from collections.abc import Callable

from pytest_kvguard.models.twins.layers import Config

_CHANGES: dict[str, Callable[[Config], Config]] = {
    # Its cut-off magnifies rounding tenfold.
    "gemma3n_text": lambda twin: {"activation_sparsity_pattern": [0.0] * twin["num_hidden_layers"]},
}


def changes(twin: Config) -> Config:
    change = _CHANGES.get(twin.get("model_type", ""))
    return change(twin) if change else {}
