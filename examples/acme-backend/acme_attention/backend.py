"""Triton's attention, reading through a list of pages that the builder keeps for itself."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend, TritonAttentionMetadataBuilder


@dataclass
class Pages:
    tokens: int  # in each
    longest: int  # request
    ids: torch.Tensor


class AcmeBuilder(TritonAttentionMetadataBuilder):
    kvguard_geometry = {
        "pages.tokens": "kernel-block-size",
        "pages.longest": "max-model-len",
        "pages.ids": "pages",
    }

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, config, device)
        tokens, longest = kv_cache_spec.block_size, config.model_config.max_model_len
        room = config.scheduler_config.max_num_seqs * math.ceil(longest / tokens)
        self.pages = Pages(tokens, longest, torch.zeros(room, dtype=torch.int32, device=device))

    def build(self, *args: Any, **kwargs: Any) -> Any:
        metadata = super().build(*args, **kwargs)
        table = metadata.block_table[:, : math.ceil(self.pages.longest / self.pages.tokens)]
        metadata.block_table = self.pages.ids[: table.numel()].view(table.shape).copy_(table)
        return metadata


class AcmeBackend(TritonAttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "ACME_PAGE"

    @staticmethod
    def get_builder_cls() -> type[AcmeBuilder]:
        return AcmeBuilder
