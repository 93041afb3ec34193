from types import SimpleNamespace

import pytest

from pytest_kvguard.inside.probe.bookkeeping.hash_index import keys_by_block


@pytest.mark.parametrize("name", ["cached_block_hashes_by_block", "renamed"])
def test_a_blocks_further_keys_are_found_under_any_name(name):
    blocks = [SimpleNamespace(block_id=0, block_hash=None), SimpleNamespace(block_id=1, block_hash=b"whole")]
    pool = SimpleNamespace(blocks=blocks, watchers={0: [print]}, counts={1: 2}, **{name: {1: {b"part"}}})
    assert list(keys_by_block(pool)) == [(b"whole", 1), (b"part", 1)]
