"""Which sizes a reproducer's script reads for a geometry finding."""

import pytest

from pytest_kvguard.domain.findings import Finding
from pytest_kvguard.tools.reproduce import sizes

LENGTH = "max_model_len   200   max_model_len of the worker's config"
AND_LENGTH = {"worker.model_config.max_model_len": 200}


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
def test_a_script_reads_only_sizes_that_are_wrong_and_that_the_runner_keeps(rule, lines, expected):
    finding = Finding(check="geometry", rule=rule, message="\n".join([*lines, "Why."]))
    assert sizes.in_worker(finding) == expected
