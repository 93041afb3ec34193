"""The VAR=value settings before a line."""

import re

from pytest_kvguard.domain.deployment import Decision
from pytest_kvguard.matrix.deployment import line, places, unrelated

_ALWAYS = {
    unrelated.MACHINE: (
        r"(NCCL|GLOO|UCX|NIXL|NVSHMEM|RAY|HF|TRANSFORMERS|S3|AWS|LMCACHE|MOONCAKE|MASTER|LD|OMP|XDG|KVGUARD)_.*"
        r"|CUDA_(VISIBLE_DEVICES|DEVICE_ORDER|HOME)|(PYTHON)?PATH|HOME|TMPDIR|.*_PROXY|LOCAL_RANK"
        r"|(TRITON|TORCHINDUCTOR|FLASHINFER|TIKTOKEN)_.*(DIR|BASE|HOME)"
        r"|VLLM_((HOST|LOOPBACK)_IP|PORT|RPC_BASE_PATH|(CACHE|CONFIG)_ROOT|USE_MODELSCOPE|PP_LAYER_PARTITION"
        r"|(DP|RAY|MOONCAKE|LORA_RESOLVER)_.*|.*_SIDE_CHANNEL_(HOST|PORT)|.*_TIMEOUT(_S|_SECONDS)?"
        r"|WORKER_MULTIPROC_METHOD|ENABLE_V1_MULTIPROCESSING)"
    ),
    unrelated.SERVER: r"VLLM_(HTTP_.*|SERVER_DEV_MODE|(USE_)?RUST_FRONTEND.*|ALLOW_RUNTIME_LORA_UPDATING)",
    unrelated.LOGS: (
        r"(OTEL|PROMETHEUS)_.*|(VLLM_)?DO_NOT_TRACK|VLLM_(.*LOGGING.*|LOG_.*|.*USAGE.*|.*PROFILER_DIR)"
    ),
}
_FOR_A_TWIN = {unrelated.WEIGHTS: r"VLLM_(.*_)?(GEMM|MOE|MARLIN|DEEPEP|SAMPLER)(_.*)?"}


def decide(name: str, value: str, is_twin: bool) -> Decision:
    if line.is_secret(name):
        return Decision(name=name, fate="ignored", note="secret")
    patterns = list(_ALWAYS.items())
    if is_twin:
        patterns += _FOR_A_TWIN.items()
    for reason, pattern in patterns:
        if re.fullmatch(pattern, name.upper()):
            return Decision(name=name, fate="ignored", note=reason)
    if places.is_place(name, value):
        return Decision(name=name, fate="gap", note=places.UNKNOWN_PLACE)
    return Decision(name=name, fate="kept", note=value)
