"""The snapshots of a healthy engine with one group of two full-attention layers."""

import math
from pathlib import Path

from pytest_kvguard.domain import snapshot
from pytest_kvguard.domain.snapshot import (
    BlockSizeCopy,
    Buffer,
    Builder,
    Cache,
    CoreState,
    Group,
    LengthCopy,
    SizeCopy,
    State,
    Table,
)
from pytest_kvguard.domain.spec import FITTED_LENGTH, REDUCED_LENGTH, EngineSpec
from pytest_kvguard.engine import launch
from pytest_kvguard.matrix.axes import gpu
from pytest_kvguard.models import families, precision, tiny

_LAYERS = ("layers.0.attn", "layers.1.attn")
_ROW = 256  # items for each token
_LARGEST_WORKSPACE = 65_536  # tokens


def dtype(spec: EngineSpec) -> str:
    return precision.model_dtype(spec, gpu.capability(spec.gpu)) or "float16"


def stages(spec: EngineSpec, rank: int) -> list[State]:
    block = spec.block_size or 16
    if spec.is_fitted:
        length = math.ceil((spec.named_length or FITTED_LENGTH) / block) * block
    elif spec.length_kind == "full":
        length = tiny.LENGTH
    else:
        length = spec.named_length or REDUCED_LENGTH
    width = math.ceil(length / block)
    full_requests = 1 if spec.is_fitted else 4
    blocks = spec.engine.get("num_gpu_blocks_override") or full_requests * width + 1
    arguments = launch.launch(spec, Path(), virtual=True).arguments
    max_num_seqs, step_tokens = arguments["max_num_seqs"], arguments["max_num_batched_tokens"] or length
    created = State(
        rank=rank,
        stage=snapshot.CREATED,
        runner="v2" if spec.runner == "auto" else spec.runner,
        graphs=not spec.eager,
        max_model_len=tiny.LENGTH if spec.is_fitted else length,
        block_size=block,
        num_blocks=None,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=step_tokens,
    )
    ready = created.model_copy(
        update={
            "stage": snapshot.READY,
            "max_model_len": length,
            "num_blocks": blocks,
            "lengths": [LengthCopy(label="copy", where="runner.max_model_len", value=length, use="read")],
            "block_counts": [SizeCopy(label="pool blocks", where="runner.num_blocks", value=blocks)],
            "tables": [Table(where="runner.table", group=0, width=width, tokens_per_column=block)],
            "buffers": [Buffer(where="runner.input_ids", size=step_tokens, holds="batch-tokens")],
            "groups": [_group(spec, block, width, blocks, max_num_seqs)],
        }
    )
    return [created, created.model_copy(update={"stage": snapshot.WARMED_UP}), ready]


def core(ready: State) -> CoreState:
    length, blocks = ready.max_model_len, ready.num_blocks or 0
    return CoreState(
        lengths=[LengthCopy(label="scheduler", where="scheduler.max_model_len", value=length, use="read")],
        block_counts=[SizeCopy(label="scheduler's blocks", where="scheduler.num_blocks", value=blocks)],
        block_sizes=[
            BlockSizeCopy(
                label="scheduler", where="scheduler.block_size", value=group.block_size, unit="block"
            )
            for group in ready.groups
        ],
    )


def _context_workspace(spec: EngineSpec, block: int, length: int, max_num_seqs: int) -> int:
    if not families.describe(spec.model).has_latent_cache:
        return 0
    return min(max(8 * length, 4 * max_num_seqs * block), _LARGEST_WORKSPACE)


def _group(spec: EngineSpec, block: int, width: int, blocks: int, max_num_seqs: int) -> Group:
    is_quantised = precision.is_cache_quantised(spec)
    item_bytes = 1 if is_quantised else 2
    layer_bytes = blocks * block * _ROW * item_bytes
    caches = [
        Cache(
            layer=layer,
            shape=[blocks, block, _ROW],
            strides=[block * _ROW, _ROW, 1],
            dtype="uint8" if is_quantised else dtype(spec),
            item_bytes=item_bytes,
            spec_item_bytes=item_bytes,
            storage=1,
            offset=index * layer_bytes,
            storage_bytes=len(_LAYERS) * layer_bytes,
            tokens_per_block=block,
            blocks=blocks,
        )
        for index, layer in enumerate(_LAYERS)
    ]
    builder = Builder(
        where="builder",
        name="FakeBuilder",
        backend="FLASH_ATTN" if spec.backend == "auto" else spec.backend,
        layers=list(_LAYERS),
        kernel_block_size=block,
        supported_sizes=[],
        supported_multiples=[16],
        copies=[BlockSizeCopy(label="builder", where="builder.block_size", value=block, unit="kernel-block")],
        buffers=[],
        context_workspace=_context_workspace(spec, block, width * block, max_num_seqs),
    )
    return Group(
        index=0,
        kind="full",
        block_size=block,
        kernel_block_size=block,
        table_width=width,
        caches=caches,
        builders=[builder],
        copies=[
            BlockSizeCopy(label="block table", where="runner.table.block_size", value=block, unit="block")
        ],
    )
