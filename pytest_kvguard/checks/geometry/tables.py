"""Rules on block tables and buffers: `table-covers-length`, `buffer-matches-table`, `buffers-cover-batch`."""

import math

from pytest_kvguard.checks.geometry.audit import Audit, Part
from pytest_kvguard.checks.geometry.history import Evidence
from pytest_kvguard.domain.snapshot import Buffer, Builder, Group, State, Table

_TABLE_ALIGNMENT = 128  # vLLM rounds a row up to this many tokens


def check(audit: Audit) -> None:
    _batch_buffers(audit)
    # A group of another kind may need no column for most of a request's tokens.
    for group in audit.known_groups:
        tables = [table for table in audit.state.tables if table.group == group.index]
        if not tables:
            continue  # which leaves Part.TABLE uncompared, and so is a gap
        _cover_length(audit, group, tables)
        for builder in group.builders:
            if not builder.is_known:
                audit.note(
                    f"kvguard does not know {builder.name}, so it cannot tell whether it found all of that "
                    f"builder's sizes and buffers. It compared {len(builder.copies) + len(builder.buffers)}. "
                    "A builder can declare them (docs/backends.md)."
                )
            for buffer in builder.buffers:
                if buffer.holds == "pages":
                    _lists_a_batch(audit, group, builder, buffer)
                elif buffer.holds == "rows":
                    _has_every_row(audit, group, builder, buffer)
                else:
                    _matches_table(audit, group, builder, buffer, tables[0])


def _cover_length(audit: Audit, group: Group, tables: list[Table]) -> None:
    rule, state, history = "table-covers-length", audit.state, audit.history
    slack = math.lcm(_TABLE_ALIGNMENT, group.block_size) * group.context_parallel
    judged = set()
    for table in tables:
        audit.compares(rule, table.where, group, Part.TABLE)
        covered = (table.width - group.draft_blocks) * table.tokens_per_column * group.context_parallel
        if covered in judged:
            continue
        judged.add(covered)
        evidence = [
            Evidence("block table", table.width, table.where, f", covering {covered} tokens"),
            Evidence.of_length(state),
        ]
        if covered < state.max_model_len:
            audit.report(rule, evidence, "A long request runs off the end of its row.", group)
        elif covered >= state.max_model_len + slack and history.length_changed and not history.was_refitted:
            why = (
                "The table is still sized for the old length. "
                "That is harmless until a consumer copies whole rows."
            )
            audit.report(rule, evidence, why, group, "warning")


def _matches_table(audit: Audit, group: Group, builder: Builder, buffer: Buffer, table: Table) -> None:
    audit.compares("buffer-matches-table", f"{buffer.where} of {builder.name}", group)
    width = table.width * table.tokens_per_column // builder.kernel_block_size
    is_too_wide = buffer.holds == "whole-rows" and buffer.size > width
    if buffer.size < width or is_too_wide:
        unit = f", in blocks of {builder.kernel_block_size}" if width != table.width else ""
        evidence = [
            Evidence("block table", width, table.where, unit),
            Evidence("buffer", buffer.size, buffer.where, f" of {builder.name}"),
        ]
        why = f"Table rows {width} wide are copied into a buffer {buffer.size} wide."
        audit.report("buffer-matches-table", evidence, why, group)


def _lists_a_batch(audit: Audit, group: Group, builder: Builder, buffer: Buffer) -> None:
    state = audit.state
    audit.compares("buffers-cover-batch", f"{buffer.where} of {builder.name}", group)
    each = math.ceil(state.max_model_len / (builder.kernel_block_size * group.context_parallel))
    needed = state.max_num_seqs * each
    if buffer.size < needed:
        evidence = [
            Evidence("buffer", buffer.size, buffer.where, f" of {builder.name}"),
            Evidence.of_length(state),
        ]
        why = f"{state.max_num_seqs} full-length requests list {needed} kernel blocks."
        audit.report("buffers-cover-batch", evidence, why, group)


def _has_every_row(audit: Audit, group: Group, builder: Builder, buffer: Buffer) -> None:
    state = audit.state
    audit.compares("buffers-cover-batch", f"{buffer.where} of {builder.name}", group)
    needed = _most_rows(state, builder.chunk)
    if buffer.size < needed:
        evidence = [
            Evidence("buffer", buffer.size, buffer.where, f" of {builder.name}"),
            Evidence("max_num_seqs", state.max_num_seqs, "scheduler_config"),
        ]
        why = f"A step may have {needed} rows"
        if builder.chunk:
            why += f", since each chunk of {builder.chunk} positions that a request runs is a row of its own"
        is_short_only_of_chunks = builder.chunk and buffer.size >= _most_rows(state, chunk=0)
        facts = ("chunk-rows",) if is_short_only_of_chunks else ()
        audit.report("buffers-cover-batch", evidence, f"{why}.", group, facts=facts)


def _most_rows(state: State, chunk: int) -> int:
    """Two tokens take a request into a second chunk, and then each further one takes a chunk's worth."""
    tokens = state.max_num_batched_tokens
    requests = min(state.max_num_seqs, tokens)
    if not chunk:
        return requests
    by_tokens = min(tokens, 2 * requests + max(tokens - 2 * requests, 0) // chunk)
    return min(by_tokens, requests * math.ceil(state.max_model_len / chunk))


def _batch_buffers(audit: Audit) -> None:
    state = audit.state
    limits = {
        "requests": ("max_num_seqs", state.max_num_seqs, "scheduler_config"),
        "batch-tokens": ("step tokens", state.max_num_batched_tokens, "scheduler_config"),
        "request-tokens": ("max_model_len", state.max_model_len, "max_model_len"),
    }
    for buffer in state.buffers:
        audit.compares("buffers-cover-batch", buffer.where, part=Part.BATCH_BUFFERS)
        label, limit, where = limits[buffer.holds]
        if buffer.size < limit:
            evidence = [Evidence("buffer", buffer.size, buffer.where), Evidence(label, limit, where)]
            audit.report("buffers-cover-batch", evidence, "The scheduler may send more than this holds.")
