"""What fork servers import ahead of time, so that no child has to."""

import contextlib
import gc
import importlib

from pytest_kvguard.models import families
from pytest_kvguard.support.patching import returns

# Only a head start: a module that a release lacks, or that is broken, is left to the engine that needs it.
_ENGINE_MODULES = (
    "pytest_kvguard.inside.service",
    "pytest_kvguard.inside.faults.inject",
    "pytest_kvguard.inside.probe.hooks",
    "vllm.entrypoints.common.cli_args",
    "vllm.entrypoints.llm",
    "vllm.model_executor.kernels.linear",
    "vllm.model_executor.models.deepseek_v2",
    "vllm.model_executor.models.mistral",
    "vllm.model_executor.models.transformers",
    "vllm.v1.attention.backends.mla.prefill.base",
    "vllm.v1.attention.backends.mla.prefill.registry",
    "vllm.v1.core.sched.async_scheduler",
    "vllm.v1.engine.core",
    "vllm.v1.executor.uniproc_executor",
    "vllm.v1.worker.gpu.model_runner",
    "vllm.v1.worker.gpu_worker",
)


def _import(*modules: str) -> None:
    for module in modules:
        with contextlib.suppress(Exception):
            importlib.import_module(module)


def engines() -> None:
    from pytest_kvguard.virtual_gpu import missing_ops

    missing_ops.install()
    _import(*_ENGINE_MODULES, "transformers.models.llama.modeling_llama")
    with contextlib.suppress(Exception):
        importlib.import_module("vllm.model_executor.layers.quantization").get_quantization_config("fp8")
    # vLLM thaws the heap and collects it. In a fork that takes seconds, and copies every shared page.
    gc.unfreeze = returns()


def references() -> None:
    kinds = [model.config["model_type"] for model in families.TINY.values() if not model.is_twin]
    _import(
        "pytest_kvguard.models.reference", *(f"transformers.models.{kind}.modeling_{kind}" for kind in kinds)
    )
