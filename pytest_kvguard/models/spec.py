"""What kvguard knows of a model before it builds an engine."""

import re
from dataclasses import dataclass, field
from typing import Any, Self

from pytest_kvguard.models import tiny
from pytest_kvguard.models.twins import shrink

_STATE_KEYS = re.compile("mamba|linear_attn|linear_conv|linear_silu|ssm_|conv_L|conv_kernel")


def _sets_state_key(part: Any) -> bool:
    """At any depth. A config may hold such a key as null, for layers that the model lacks."""
    if isinstance(part, list):
        return any(_sets_state_key(item) for item in part)
    if isinstance(part, dict):
        keys = [key for key, value in part.items() if value is not None]  # lightning's only key may be false
        return any(_STATE_KEYS.search(str(key)) or _sets_state_key(part[key]) for key in keys)
    return False


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """The defaults are those of a trained model, from the hub or a folder."""

    name: str
    config: dict[str, Any] = field(default_factory=dict)  # only of a model that kvguard generates
    weights: str = ""  # the function that makes its weights from its config, as module:name
    is_small: bool = False  # it gets small steps and a small pool, and the virtual GPU runs it quickly
    is_trained: bool = True  # it has a tokenizer, and its answers mean something
    has_measured_tolerance: bool = False
    is_trusted: bool = False  # vLLM has no reason to turn its config down, or to serve it in a lesser way
    oldest_release: str = "0"  # of vLLM, that can load it
    twin_of: dict[str, Any] = field(default_factory=dict)  # the whole config that a twin is shrunk from
    queries_per_kv_head: int = shrink.QUERIES_PER_KV_HEAD  # in a twin of a model whose heads are grouped
    sends_images: bool = False  # by default. Any other multimodal twin gets them only if the case says so

    @classmethod
    def tiny(
        cls, name: str, config: dict[str, Any], weights: str = "pytest_kvguard.models.weights:generate"
    ) -> Self:
        return cls(
            name=name,
            config=config,
            weights=weights,
            is_small=True,
            is_trained=False,
            has_measured_tolerance=True,
            is_trusted=True,
        )

    @classmethod
    def twin(
        cls, name: str, real: dict[str, Any], is_trusted: bool = False, oldest_release: str = "0"
    ) -> Self:
        """Its `config` is the real one's text part, with the real sizes but for the length and the dtype."""
        known = {"max_position_embeddings": tiny.LENGTH, "dtype": shrink.dtype(real)}
        return cls(
            name=name,
            config=shrink.text_part(real) | known,
            is_small=True,
            is_trained=False,
            is_trusted=is_trusted,
            oldest_release=oldest_release,
            twin_of=real,
        )

    @property
    def is_twin(self) -> bool:
        return bool(self.twin_of)

    @property
    def is_multimodal_twin(self) -> bool:
        return self.is_twin and shrink.is_wrapper(self.twin_of)

    def is_sent_images(self, engine: dict[str, Any]) -> bool:
        """In a case with those engine arguments."""
        return self.is_multimodal_twin and not engine.get("language_model_only", not self.sends_images)

    @property
    def has_state(self) -> bool:
        """Known to have layers with a recurrent state, that is."""
        return _sets_state_key(self.config)

    @property
    def is_generated(self) -> bool:
        return bool(self.config)

    @property
    def has_latent_cache(self) -> bool:
        return bool(self.config.get("kv_lora_rank"))

    @property
    def is_sparse(self) -> bool:
        return bool(self.config.get("index_topk"))

    @property
    def has_chunks(self) -> bool:
        return bool(self.config.get("attention_chunk_size"))

    @property
    def has_one_group(self) -> bool:
        """Known to have, that is."""
        return self.is_generated and not self.is_twin and len(set(self.config.get("layer_types", ()))) <= 1
