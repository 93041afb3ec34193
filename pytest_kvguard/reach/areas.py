"""The table of what counts as vLLM's KV code. It goes by folder where it can, so that new files count."""

import re
from dataclasses import dataclass
from pathlib import Path

# No engine on an NVIDIA GPU can load these.
_OF_OTHER_MAKERS = re.compile(r"(^|_)(rocm|aiter|flydsl|cpu|amx|zentorch|xpu|tpu)(_|$)")
OTHER_MAKERS = "Other makers' attention"
KERNELS = "Attention kernels"


@dataclass(frozen=True)
class Area:
    name: str
    patterns: tuple[str, ...]  # under vllm/, in any supported release
    is_counted: bool = True  # in the total


_OTHER_MAKERS_AREA = Area(OTHER_MAKERS, (), is_counted=False)  # it takes its files from the others
AREAS = (
    Area("Pool, managers and planning", ("v1/core/*cache*.py", "v1/core/block_pool.py", "v1/kv_cache_*.py")),
    Area("Scheduler", ("v1/core/sched/*.py",)),
    Area(
        "Runner",
        (
            "v1/cudagraph_dispatcher.py",
            "v1/worker/*kv_*.py",
            "v1/worker/block_table.py",
            "v1/worker/cp_utils.py",
            "v1/worker/gpu_input_batch.py",
            "v1/worker/gpu_model_runner.py",
            "v1/worker/mamba_utils.py",
            "v1/worker/replayssm_utils.py",
            "v1/worker/utils.py",
            "v1/worker/gpu/attn_utils.py",
            "v1/worker/gpu/block_table.py",
            "v1/worker/gpu/buffer_utils.py",
            "v1/worker/gpu/cp_utils.py",
            "v1/worker/gpu/cudagraph_utils.py",
            "v1/worker/gpu/input_batch.py",
            "v1/worker/gpu/kv_*.py",
            "v1/worker/gpu/model_runner.py",
            "v1/worker/gpu/model_states/*.py",
            "v1/worker/gpu/states.py",
        ),
    ),
    Area(
        "Backends and builders",
        ("v1/attention/*.py", "v1/attention/backends/**/*.py", "model_executor/layers/attention/*.py"),
    ),
    Area(KERNELS, ("v1/attention/ops/**/*.py",), is_counted=False),
    _OTHER_MAKERS_AREA,
)


def files_by_area(vllm: Path) -> dict[Area, list[Path]]:
    found: dict[Area, list[Path]] = {area: [] for area in AREAS}
    for area in AREAS:
        for file in sorted({file for pattern in area.patterns for file in vllm.glob(pattern)}):
            names = file.relative_to(vllm).with_suffix("").parts
            found[_OTHER_MAKERS_AREA if any(map(_OF_OTHER_MAKERS.search, names)) else area].append(file)
    return found
