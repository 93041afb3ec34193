"""Which sizes a reproducer's script reads for a geometry finding."""

import pytest

from pytest_kvguard.domain.findings import Finding
from pytest_kvguard.tools.reproduce import sizes

LENGTH = "max_model_len   200   max_model_len of the worker's config"
AND_LENGTH = {"worker.model_config.max_model_len": 200}
KV_CACHE = "KV cache   32   layers.0.attn, shape (9, 2, 32, 128)"
GROUPS_BLOCK_SIZE = "worker.model_runner.kv_cache_config.kv_cache_groups[1].kv_cache_spec.block_size"


@pytest.mark.parametrize(
    ("rule", "lines", "expected"),
    [
        (
            "table-covers-length",
            ["block table     8     runner.tables[0], covering 128 tokens", LENGTH],
            {"size(worker.model_runner.tables[0])": 8, **AND_LENGTH},
        ),
        (
            "buffer-matches-table",
            ["buffer   64   runner.attn_groups[0][0].builder.rows of Builder"],
            {"size(worker.model_runner.attn_groups[0][0].get_metadata_builder().rows)": 64},
        ),
        (
            "buffers-cover-batch",
            ["buffer   4   runner.tokens rows"],
            {"size(worker.model_runner.tokens, axis=0)": 4},
        ),
        (
            "buffers-cover-batch",
            ["buffer   4   runner.tokens", "max_num_seqs   8   scheduler_config"],
            {"size(worker.model_runner.tokens)": 4, "worker.scheduler_config.max_num_seqs": 8},
        ),
        ("buffers-cover-batch", ["buffer   4   runner.tokens", "another limit   8   elsewhere"], {}),
        (
            "block-size-agrees",
            ["block table   16   runner.size", KV_CACHE, "Slots are computed for 16-token blocks."],
            {"size(worker.model_runner.size)": 16, GROUPS_BLOCK_SIZE: 32},
        ),
        ("block-size-agrees", [KV_CACHE, "KV group   48   groups[1].block_size"], {}),
        ("block-size-agrees", ["block table   32   runner.table.block_size x blocks_per_kv_block"], {}),
        (
            "buffer-matches-table",
            ["table   9   runner.table, in blocks of 16", "buffer   8   runner.rows"],
            {},
        ),
        ("length-agrees", ["scheduler   100   scheduler.max_model_len", LENGTH], {}),
        ("cache-holds-pool", ["pool blocks   90   runner.kv_cache_config.num_blocks"], {}),
    ],
)
def test_a_script_reads_both_sides_of_a_wrong_size_or_neither(rule, lines, expected):
    finding = Finding(check="geometry", rule=rule, group=1, message="\n".join([*lines, "Why."]))
    assert sizes.in_worker(finding) == expected
