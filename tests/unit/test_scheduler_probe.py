"""What the probe reads from a scheduler, its pool and its connector."""

from types import SimpleNamespace

import pytest

from pytest_kvguard.inside import request_ids
from pytest_kvguard.inside.probe import block_accounts, scheduler_probe


@pytest.mark.parametrize(
    ("counts", "free", "words"),
    [
        ([0, 0], 2, None),
        ([0, 1], 1, "still held, such as 1"),
        ([-1, 0], 2, "more often"),
        ([0, 0], 3, "twice"),
    ],
)
def test_a_drained_pool_has_its_accounts_in_order(counts, free, words):
    blocks = [
        SimpleNamespace(block_id=index, ref_cnt=count, is_null=False) for index, count in enumerate(counts)
    ]
    fault, _ = block_accounts.fault(SimpleNamespace(blocks=blocks, get_num_free_blocks=lambda: free), 2)
    assert words in fault if words else fault is None


@pytest.mark.parametrize(("references", "owned"), [(2, 7), (1, -1)])
def test_a_block_with_fewer_references_than_holders_is_nobodys(references, owned):
    held = SimpleNamespace(blocks=[[SimpleNamespace(block_id=7, ref_cnt=references, is_null=False)]])
    manager = SimpleNamespace(get_blocks=lambda _request_id: held)
    assert block_accounts.owned(manager, "ab") == {"a": [[owned]], "b": [[owned]]}


@pytest.mark.parametrize(("sent", "expected"), [(None, []), ({1: {"b": (64, 9)}}, [("b", 1, 9)])])
def test_checkpoints_outside_the_tables_are_read_from_the_step(sent, expected):
    assert list(block_accounts.checkpoints(SimpleNamespace(mamba_prefill_checkpoints=sent))) == expected


@pytest.mark.parametrize("name", ["plain", "1_a#b*", "x-y"])
def test_a_request_is_known_again_by_its_id(name):
    assert request_ids.request_name(f"{request_ids.make(name, 3)}-8f2c") == name
    several = request_ids.make(name, 3, samples=2)
    names = [request_ids.request_name(f"{request_ids.of_sample(several, index)}-8f2c") for index in (0, 1)]
    assert names == [name, f"{name}[1]"]


def test_whether_a_reset_must_empty_a_store_follows_from_the_connectors_class():
    base = type("Base", (), {"reset_cache": None})
    plain, offloader = type("Plain", (base,), {})(), type("OffloadingConnector", (base,), {})()
    own = type("Own", (base,), {"reset_cache": None})()
    several = [SimpleNamespace(_connectors=parts) for parts in ([own, offloader], [own, plain])]
    can_reset = [scheduler_probe._can_reset(each) for each in (plain, offloader, own, *several)]
    assert can_reset == [False, True, True, True, False]
