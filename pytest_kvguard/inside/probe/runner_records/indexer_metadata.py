"""`indexer-sees-context`. Wrong keys move only the edge of the top-k, which logprobs hardly show."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from pytest_kvguard.domain.steps import Lapse
from pytest_kvguard.inside.ledger.operations import Ints, Shard
from pytest_kvguard.inside.probe.host_copies import host_copy
from pytest_kvguard.inside.probe.runner_records.common_metadata import Step
from pytest_kvguard.support.patching import has

_RULE = "indexer-sees-context"
_BUILDER = "DeepseekV32IndexerMetadataBuilder"  # its subclasses lay their rows out in other ways


def lapses(builder: Any, step: Step, metadata: Any) -> Iterator[Lapse]:
    is_compressed = getattr(builder, "compress_ratio", 1) > 1
    if type(builder).__name__ != _BUILDER or is_compressed or getattr(builder, "use_shardq", False):
        return
    if not has(metadata, "decode", "prefill", "num_decodes") or (step.lengths < step.queries).any():
        return  # a dummy step's lengths need make no sense
    due = _Due(step, _shard(builder))
    problems = [*_of_decodes(due, metadata.decode, metadata.num_decodes), *_of_prefills(due, metadata)]
    if problems:
        yield Lapse(_RULE, f"{_BUILDER} makes {problems[0]}.")


def _shard(builder: Any) -> Shard:
    ranks = getattr(builder, "dcp_world_size", 1)
    return Shard() if ranks == 1 else Shard(builder.dcp_rank, ranks, builder.cp_kv_cache_interleave_size)


class _Due:
    """What follows from the step, for each of its tokens."""

    def __init__(self, step: Step, shard: Shard) -> None:
        self.step, self.shard = step, shard
        self.table = host_copy(step.common.block_table_tensor)
        self.request = np.repeat(np.arange(len(step.lengths)), step.queries)
        self.context = (step.lengths - step.starts[1:])[self.request] + np.arange(len(self.request)) + 1

    def held(self, lengths: Ints) -> Ints:
        """How many of so many positions this rank holds."""
        is_own = self.shard.owner(np.arange(lengths.max(initial=0))) == self.shard.rank
        counts: Ints = _running_total(is_own)[lengths]
        return counts


def _running_total(values: Ints) -> Ints:
    return np.concatenate([[0], np.cumsum(values)]).astype(np.int64)


def _differs(owner: Any, field: str, due: Any) -> Iterator[str]:
    """In the first entries, which are those in use. A field that this release lacks is passed over."""
    value = getattr(owner, field, None)
    if value is None:
        return
    due = np.atleast_1d(due)
    found = np.atleast_1d(value) if isinstance(value, int) else host_copy(value)
    found = (found if due.ndim > 1 else found.ravel())[: len(due)]
    if due.ndim > 1:  # tables may be padded to different widths
        width = min(found.shape[1], due.shape[1])
        found, due = found[:, :width], due[:, :width]
    if len(found) < len(due):
        yield f"a {field} of {len(found)} entries, where {len(due)} are due"
    elif len(wrong := np.argwhere(found != due)):
        place = tuple(wrong[0].tolist())
        yield f"a {field} with {found[place]} at {list(place)}, where {due[place]} is due"


def _of_decodes(due: _Due, decode: Any, count: int) -> Iterator[str]:
    if decode is None:
        return
    step, tokens = due.step, int(due.step.starts[count])
    requests, queries = due.request[:tokens], step.queries[:count]
    if getattr(decode, "requires_padding", False) and len(set(queries[queries > 0])) > 1:
        return  # its rows then have gaps
    has_row_for_each_token = len(decode.block_table) >= tokens and decode.seq_lens.shape[-1] == 1
    if has_row_for_each_token:
        yield from _differs(decode, "block_table", due.table[requests])
        yield from _differs(decode, "decode_lens", np.ones(tokens, dtype=int))
        padding = np.zeros(max(decode.seq_lens.numel() - tokens, 0), dtype=int)
        yield from _differs(decode, "seq_lens", np.concatenate([due.held(due.context[:tokens]), padding]))
        yield from _differs(decode, "indices", requests)
    else:
        yield from _differs(decode, "block_table", due.table[:count][queries > 0])
        yield from _differs(decode, "decode_lens", queries)
        if decode.seq_lens.numel() >= tokens:  # an older release's kernel counts back from each length
            yield from _differs(decode, "seq_lens", due.held(due.context[:tokens]))
    yield from _differs(decode, "per_req_decode_lens", queries)
    yield from _differs(decode, "query_start_loc", step.starts[: count + 1])


def _of_prefills(due: _Due, metadata: Any) -> Iterator[str]:
    step, end = due.step, int(due.step.starts[metadata.num_decodes])
    for chunk in metadata.prefill.chunks if metadata.prefill else ():
        if chunk.token_start != end or not end < chunk.token_end <= len(due.request):
            yield f"a chunk of tokens {chunk.token_start} to {chunk.token_end}, after one that ends at {end}"
            return
        first = int(getattr(chunk, "req_start", due.request[end]))
        yield from _of_chunk(due, chunk, slice(first, first + chunk.num_reqs))
        end = chunk.token_end
    if metadata.prefill and end != step.starts[-1]:
        yield f"chunks that end at token {end} of {step.starts[-1]}"


def _of_chunk(due: _Due, chunk: Any, rows: slice) -> Iterator[str]:
    lengths, tokens = due.step.lengths[rows], slice(chunk.token_start, chunk.token_end)
    own = due.request[tokens] - rows.start
    if own.min() < 0 or own.max() >= len(lengths):
        yield f"a chunk of requests {rows.start} to {rows.stop}, with tokens of others"
        return
    gathered = _running_total(due.held(lengths))
    yield from _differs(chunk, "block_table", due.table[rows])
    yield from _differs(chunk, "cu_seq_lens", _running_total(lengths))
    yield from _differs(chunk, "local_cu_seq_lens", gathered)
    yield from _differs(chunk, "cu_seqlen_ks", gathered[own])
    yield from _differs(chunk, "cu_seqlen_ke", gathered[own] + due.held(due.context[tokens]))
    yield from _differs(chunk, "token_to_seq", np.repeat(np.arange(len(lengths)), lengths))
    bounds = {
        "total_seq_lens": lengths.sum(),
        "local_total_seq_lens": gathered[-1],
        "max_seqlen_k": lengths.max(),
    }
    for name, least in bounds.items():
        if getattr(chunk, name, least) < least:
            yield f"a {name} of {getattr(chunk, name)}, where {least} are needed"
    if getattr(chunk, "skip_kv_gather", False) and chunk.token_start == due.step.starts[rows.start]:
        yield "a first chunk that skips the gathering of its keys"
