"""The few models that the general way of twinning does not suit."""

from collections.abc import Callable

from pytest_kvguard.models.twins.layers import Config

# By `model_type`.
_CHANGES: dict[str, Callable[[Config], Config]] = {
    # Its cut-off magnifies rounding tenfold.
    "gemma3n_text": lambda twin: {"activation_sparsity_pattern": [0.0] * twin["num_hidden_layers"]},
}

# Under their `model_type`, transformers has a later model with other layers.
NOT_IN_TRANSFORMERS = ("BailingMoeV2_5ForCausalLM",)


def changes(twin: Config) -> Config:
    change = _CHANGES.get(twin.get("model_type", ""))
    return change(twin) if change else {}
