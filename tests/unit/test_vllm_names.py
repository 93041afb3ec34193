"""Names in vLLM that the virtual GPU relies on, where a rename would weaken a check and raise nothing."""

import re
import sys
from types import ModuleType

import pytest
import torch

from pytest_kvguard.domain.errors import MissingKernelError
from pytest_kvguard.support import installation
from pytest_kvguard.virtual_gpu import gpu_paths
from pytest_kvguard.virtual_gpu.kernels import flex
from pytest_kvguard.virtual_gpu.kernels.registry import Kernels


def source_of(name):
    """Of a module, or of all in a package."""
    path = installation.vllm_folder().parent.joinpath(*name.strip(".").split("."))
    files = path.rglob("*.py") if path.is_dir() else [path.with_suffix(".py")]
    return "".join(file.read_text() for file in files)


@pytest.mark.skipif(installation.is_before("0.35"), reason="older releases lack some of these")
@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        *((name, r"device\)?\.type") for name in sorted(gpu_paths._SEE_A_CUDA_DEVICE)),
        ("vllm.v1.worker.utils", rf"def {gpu_paths._COPIES_BLOCKS}\("),
        (flex._MODULE, r"= flex_attention_compiled\("),
    ],
)
def test_the_code_is_still_where_it_is_looked_for(name, pattern):
    assert re.search(pattern, source_of(name))


@pytest.mark.skipif(installation.is_before("0.35"), reason="older releases lack some of these")
def test_the_modules_that_see_cuda_tensors_exist_and_some_still_ask():
    sources = [source_of(name) for name in gpu_paths._SEE_CUDA_TENSORS]
    assert any("is_cuda" in source for source in sources)


@pytest.mark.parametrize("name", ["flex_attention_compiled", "renamed"])
def test_flex_attention_is_refused_if_it_would_run_uncompiled(monkeypatch, name):
    backend = ModuleType("backend")
    vars(backend).update({name: print, "FlexAttentionImpl": type("Impl", (), {"forward": lambda _self: 1})})
    monkeypatch.setitem(sys.modules, "backend", backend)
    monkeypatch.setattr(flex, "_MODULE", "backend")
    flex.register(Kernels())
    if name == "renamed":
        with pytest.raises(MissingKernelError, match="flex_attention_compiled"):
            backend.FlexAttentionImpl().forward()
    else:
        assert backend.FlexAttentionImpl().forward() == 1
        assert backend.flex_attention_compiled.__wrapped__ is flex.flex_attention


def test_a_release_with_no_indexer_is_passed_over(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cuda", None)  # so that it is put back
    monkeypatch.setattr(gpu_paths, "_STATE_BUILDERS", ())
    monkeypatch.setattr(gpu_paths, "_INDEXER", "json.absent")
    gpu_paths.install()
