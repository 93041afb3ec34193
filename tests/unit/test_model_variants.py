"""Other weights, and the sizes that a model has only because of its GPU."""

import pytest
import safetensors.torch
import torch

from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.matrix.case import Case
from pytest_kvguard.models import generated, store, variants


def test_a_reload_changes_some_weight_or_says_that_it_cannot(tmp_path):
    def reloaded(name, seed=1):
        safetensors.torch.save_file({name: torch.ones(32, 2)}, tmp_path / "model.safetensors")
        return dict(variants.reloaded(tmp_path, seed))[name]

    assert reloaded("attn.o_proj.weight").min() == -1
    assert reloaded("attn.c_proj.weight", seed=0).min() == 1
    with pytest.raises(SetupError, match="cannot make other weights"):
        reloaded("attn.c_proj.weight")


@pytest.mark.parametrize(
    ("gpu", "capability", "is_changed"),
    [("12.0", None, True), ("local", (12, 0), True), ("local", (9, 0), False), ("h100", None, False)],
)
def test_a_sparse_model_has_the_top_k_that_its_gpu_takes(monkeypatch, gpu, capability, is_changed):
    monkeypatch.setattr(generated, "with_config", lambda _folder, changes: changes)
    served = store.served_folder(Case(gpu=gpu, model="tiny-sparse-mla").spec, capability)
    assert (served == {"index_topk": 2048}) == is_changed
