"""What a workload needs of a worker's model: its embeddings, and a reload of its weights."""

import contextlib
import json
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from pytest_kvguard.models import variants
from pytest_kvguard.support.patching import need


@torch.inference_mode()
def embed(worker: Any, tokens_json: str) -> str:
    """Only the first pipeline stage has them."""
    from vllm.distributed import get_pp_group

    if not get_pp_group().is_first_rank:
        return "[]"
    tokens = torch.tensor(json.loads(tokens_json), device=need(worker, "device"))
    model = need(worker, "model_runner.get_model")()
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            if hasattr(module, "base_layer"):  # LoRA's wrappers work only within a step
                stack.enter_context(mock.patch.object(module, "forward", module.base_layer.forward))
        return json.dumps(need(model, "embed_input_ids")(tokens).float().tolist())


def reload(worker: Any, seed: int) -> None:
    if seed:
        folder = Path(need(worker, "vllm_config.model_config.model"))
        need(worker, "reload_weights")(weights_iterator=variants.reloaded(folder, seed))
    else:
        need(worker, "reload_weights")()
