"""The table of what vLLM's metadata builders hold. To miss what one is listed with is a gap."""

from dataclasses import dataclass, field

from pytest_kvguard.domain.snapshot import Holds


@dataclass(frozen=True, kw_only=True)
class Expected:
    """Attributes, by the names that they have had from vLLM 0.24 to 0.36."""

    backend: str | None = None  # by which vLLM's own builder is still known if its class is renamed
    block_size: str | None = None  # a copy of the kernel block size
    buffers: dict[str, Holds] = field(default_factory=dict)
    unrelated: tuple[str, ...] = ()  # named like a block size or a block table, but sized by something else
    only_on_cuda: bool = False


def _dense_mla(backend: str) -> Expected:
    return Expected(backend=backend, block_size="page_size", only_on_cuda=True)


# By class name. An entry holds for subclasses too.
_BUILDERS = {
    "FlashAttentionMetadataBuilder": Expected(backend="FLASH_ATTN", block_size="block_size"),
    "TritonAttentionMetadataBuilder": Expected(backend="TRITON_ATTN", block_size="block_size"),
    "FlexAttentionMetadataBuilder": Expected(backend="FLEX_ATTENTION", block_size="block_size"),
    "FlashInferMetadataBuilder": Expected(
        backend="FLASHINFER",
        block_size="page_size",
        buffers={"paged_kv_indices": "pages", "paged_kv_last_page_len": "rows"},
    ),
    "CutlassMLAMetadataBuilder": _dense_mla("CUTLASS_MLA"),
    "FlashAttnMLAMetadataBuilder": _dense_mla("FLASH_ATTN_MLA"),
    "FlashInferMLAMetadataBuilder": _dense_mla("FLASHINFER_MLA"),
    "FlashMLAMetadataBuilder": _dense_mla("FLASHMLA"),
    "TritonMLAMetadataBuilder": _dense_mla("TRITON_MLA"),
    "HpcAttnMetadataBuilder": Expected(backend="HPC_ATTN"),
    "SparseMLACommonMetadataBuilder": Expected(),
    "FlashMLASparseMetadataBuilder": Expected(backend="FLASHMLA_SPARSE"),
    "FlashInferMLASparseMetadataBuilder": Expected(backend="FLASHINFER_MLA_SPARSE"),
    "DeepseekV32IndexerMetadataBuilder": Expected(
        backend="DEEPSEEK_V32_INDEXER", buffers={"expanded_block_table_buffer": "whole-rows"}
    ),
    # These tables span only a window, this list holds the selected tokens, and this size is a ratio.
    "FlashInferTSMetadataBuilder": Expected(unrelated=("_buf_block_table",)),
    "AiterFlashAttentionMetadataBuilder": Expected(unrelated=("_swa_block_table",)),
    "ROCMAiterMLASparseMetadataBuilder": Expected(unrelated=("paged_kv_indices",)),
    "Qwen4ExpQSANvidiaMetadataBuilder": Expected(unrelated=("block_size",)),
}


def expected_of(builder: type, backend: str) -> Expected | None:
    """None for a builder that derives from none in the table."""
    for base in builder.__mro__:
        if base.__name__ in _BUILDERS:
            return _BUILDERS[base.__name__]
    if not builder.__module__.startswith("vllm."):
        return None
    return next((each for each in _BUILDERS.values() if each.backend == backend), None)
