"""What is built: one engine."""

import math
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

# Just past a multiple of 128, where a table that was rounded down falls short at every block size.
REDUCED_LENGTH = 1033
FITTED_LENGTH = 1024
REPLICAS = 2  # of a data-parallel case
PRODUCTION = "production"  # a value of the scale axis
TWIN = "twin:"  # before a model's name
BREAKABLE_GRAPHS = "VLLM_USE_BREAKABLE_CUDAGRAPH"
_POOL_ARGUMENTS = {"kv_cache_memory_bytes", "num_gpu_blocks_override"}
_CAPTURE_SIZE_ARGUMENTS = ("cudagraph_capture_sizes", "max_cudagraph_capture_size")
_OTHER_RANK_ARGUMENTS = ("pipeline_parallel_size", "prefill_context_parallel_size")
_SPECULATION = {"spec_method": "method", "spec_model": "model", "spec_tokens": "num_speculative_tokens"}
NIXL_CONNECTORS = ("NixlConnector", "NixlPullConnector", "NixlPushConnector")
SEARCHING_DRAFTERS = ("ngram", "[ngram]", "ngram_gpu", "suffix")  # vLLM takes these for a model's name too


@dataclass(frozen=True, kw_only=True)
class EngineSpec:
    """Each axis is also an attribute. Tests whose specs have one id share an engine."""

    id: str
    axes: dict[str, Any]
    engine: dict[str, Any]  # the suite's own engine arguments
    env: dict[str, str]  # and its own variables
    arguments: dict[str, Any]  # all that was asked of vLLM: what the axes set, and `engine`
    variables: dict[str, str]  # likewise, with `env`
    prefiller: dict[str, Any] | None = None  # the axes in which a hand-over's first engine differs

    if TYPE_CHECKING:
        model: str = ""
        gpu: str = ""
        backend: str = ""
        block_size: int | None = None
        length: str = ""
        runner: str = ""
        tensor_parallel: int = 1
        speculation: str = ""
        core: str = ""
        kv_cache_dtype: str = ""
        eager: bool = False
        scale: str = ""
    else:

        def __getattr__(self, axis):
            try:
                return vars(self)["axes"][axis]
            except KeyError:
                raise AttributeError(f"There is no axis {axis!r}.") from None

    @property
    def length_kind(self) -> str:
        return self.length.partition(":")[0]

    @property
    def named_length(self) -> int | None:
        size = self.length.partition(":")[2]
        return int(size) if size else None

    @property
    def is_fitted(self) -> bool:
        return self.length_kind in ("autofit", "refit")

    @property
    def ranks(self) -> int:
        """Of one data-parallel replica."""
        others = [self.engine.get(name) or 1 for name in _OTHER_RANK_ARGUMENTS]
        return self.tensor_parallel * math.prod(count for count in others if isinstance(count, int))

    @property
    def prefiller_ranks(self) -> int:
        if not self.hands_over:
            return 0
        tensor_parallel: int = (self.prefiller or {}).get("tensor_parallel", self.tensor_parallel)
        return self.ranks // self.tensor_parallel * tensor_parallel

    @property
    def replicas(self) -> int:
        count = self.engine.get("data_parallel_size")
        return count if isinstance(count, int) and count > 1 else 1

    @property
    def gpus(self) -> int:
        """Of all the case's engines."""
        return self.ranks * self.replicas + self.prefiller_ranks

    @property
    def sizes_own_pool(self) -> bool:
        return bool(_POOL_ARGUMENTS & self.engine.keys())

    @property
    def compilation(self) -> dict[str, Any]:
        """What was asked of compilation and graphs. vLLM takes a bare number for the mode."""
        config = self.engine.get("compilation_config", {})
        return config if isinstance(config, dict) else {"mode": config}

    @property
    def asks_to_compile(self) -> bool:
        """Whether it names torch.compile, or turns down breakable graphs, which leaves only that."""
        if self.eager:
            return False
        if "mode" in self.compilation:
            return str(self.compilation["mode"]).upper() not in ("0", "NONE")
        return self.env.get(BREAKABLE_GRAPHS) == "0"

    @property
    def is_batch_invariant(self) -> bool:
        return self.env.get("VLLM_BATCH_INVARIANT", "0") != "0"

    @property
    def names_capture_sizes(self) -> bool:
        return any(name in self.engine or name in self.compilation for name in _CAPTURE_SIZE_ARGUMENTS)

    @property
    def speculative_config(self) -> dict[str, Any]:
        """All that was asked of speculation, by the axis or any engine argument. Empty if there is none."""
        config = self.arguments.get("speculative_config")
        short = {key: self.arguments[name] for name, key in _SPECULATION.items() if self.arguments.get(name)}
        return {**(config if isinstance(config, dict) else {}), **short}

    @property
    def connector(self) -> dict[str, Any]:
        """What `kv_transfer_config` asks for."""
        config = self.arguments.get("kv_transfer_config")
        return config if isinstance(config, dict) else {}

    @property
    def uses_nixl(self) -> bool:
        return self.connector.get("kv_connector") in NIXL_CONNECTORS

    @property
    def hands_over(self) -> bool:
        """Whether a second engine prefills for this one."""
        if self.uses_nixl or (self.connector and self.prefiller is not None):
            return True
        has_one_role = self.connector.get("kv_role") in ("kv_producer", "kv_consumer")
        return has_one_role and bool(self.connector.get("kv_connector_module_path"))

    @property
    def has_model_drafter(self) -> bool:
        """Whether drafts come from layers with a KV cache, and not from a search of the text."""
        config = self.speculative_config
        return bool(config) and config.get("method", config.get("model")) not in SEARCHING_DRAFTERS


def model_label(model: str) -> str:
    """The last part of a model's name, safe in ids, paths and commands."""
    if model.startswith(TWIN):
        return f"twin-{model_label(model.removeprefix(TWIN).removesuffix('/config.json'))}"
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", model.rstrip("/").rpartition("/")[2])[-64:]


def merge(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Engine arguments, with `changes` laid over `base` table by table."""
    nested = {
        name: merge(base[name], value)
        for name, value in changes.items()
        if isinstance(value, dict) and isinstance(base.get(name), dict)
    }
    return {**base, **changes, **nested}
