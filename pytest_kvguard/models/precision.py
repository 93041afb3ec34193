"""The dtypes that a case asks for, by its own settings or through its model's config."""

import json
import re
from typing import Any

from pytest_kvguard.domain.spec import EngineSpec
from pytest_kvguard.models import families, store
from pytest_kvguard.support import files

PLAIN = ("float16", "bfloat16", "float32")
_ALIASES = {"half": "float16", "float": "float32"}
_BFLOAT16_BACKENDS = {"FLASHINFER_MLA", "HPC_ATTN", "TOKENSPEED_MLA"}
_CONFIG_LIMIT = 64 * files.MEBIBYTE
# How quantisers' configs say that the cache is quantised too.
_QUANTISED_CACHE = re.compile(r'"(kv_cache_scheme|kv_cache_quant_algo|fp8_kv_cache)"\s*:\s*(\{|"|true)')
_FOUR_BIT_CACHE = re.compile(r'"kv_cache_quant_algo": "nvfp4"|"kv_cache_scheme": \{[^{}]*"num_bits": 4', re.I)


def needs_bfloat16(spec: EngineSpec, capability: tuple[int, int] | None) -> bool:
    """Whether a tiny model meets kernels that vLLM offers in fp16, but that take or give only bf16."""
    model = families.describe(spec.model)
    is_blackwell = capability is not None and capability[0] == 10
    picks_flashinfer_mla = spec.backend == "auto" and is_blackwell and model.has_latent_cache
    has_other_cache = cache_dtype(spec) not in ("auto", "float16")
    is_needed = has_other_cache or spec.backend in _BFLOAT16_BACKENDS or picks_flashinfer_mla
    return model.is_generated and is_needed


def model_dtype(spec: EngineSpec, capability: tuple[int, int] | None) -> str | None:
    """None where the choice is left to vLLM, as it is for a checkpoint in float32."""
    asked: Any = spec.engine.get("dtype")
    if asked is None and needs_bfloat16(spec, capability):
        return "bfloat16"
    if asked not in (None, "auto"):
        return str(_ALIASES.get(asked, asked))
    if spec.engine.get("hf_overrides"):
        return None
    model = families.describe(spec.model)
    if model.is_generated:
        return str(model.config["dtype"])
    stored = set(re.findall(r'"(?:torch_)?dtype"\s*:\s*"(\w+)"', _configs(spec)))
    return stored.pop() if stored in ({"float16"}, {"bfloat16"}) else None


def is_cache_quantised(spec: EngineSpec) -> bool:
    if spec.kv_cache_dtype != "auto":
        return spec.kv_cache_dtype not in PLAIN
    model = families.describe(spec.model)
    return bool(_QUANTISED_CACHE.search(json.dumps(model.twin_of) if model.is_generated else _configs(spec)))


def cache_dtype(spec: EngineSpec) -> str:
    """A twin has no quantiser's config to tell vLLM of its cache, so it is asked for by name."""
    model = families.describe(spec.model)
    if spec.kv_cache_dtype != "auto" or not model.is_twin or not is_cache_quantised(spec):
        return spec.kv_cache_dtype
    return "nvfp4" if _FOUR_BIT_CACHE.search(json.dumps(model.twin_of)) else "fp8"


def _configs(spec: EngineSpec) -> str:
    paths = [store.own_folder(spec) / name for name in ("config.json", "hf_quant_config.json")]
    return "".join(files.read_text(path, _CONFIG_LIMIT) for path in paths if path.is_file())
