"""A user's own tests, on real engines."""

USERS_TESTS = """
import pytest
from pytest_kvguard import Request, Workload

case = pytest.mark.kvguard
pytestmark = case(backend="FLASH_ATTN", length="reduced:200")
BUG = {"rule": "table-covers-length", "vllm": ">=0.1", "link": "https://example.org/1"}

@case(block_size=32, length="autofit")
def test_snapshot(kv_case, kv_snapshot):
    assert kv_case.block_size == 32
    (group,) = kv_snapshot.groups
    assert group.table_width * group.block_size == kv_snapshot.max_model_len == 1024
    assert len(kv_snapshot.ranks) == 1
    assert [stage.stage for stage in kv_snapshot.stages] == [
        "runner-created", "model-loaded", "block-size-chosen", "auto-fit",
        "kv-initialised", "warmed-up", "ready",
    ]

@case(block_size=16, reference="cold-prefill")
def test_engine(kv_engine):
    assert [len(done.tokens) for done in kv_engine.generate([[5, 6], [7]], max_tokens=3)] == [3, 3]
    assert kv_engine.run("prefix-hits").findings == kv_engine.findings == []

@case(block_size=48)
def test_event(kv_engine):
    kv_engine.run(Workload("mine", [Request(name="a", prompt=[5])], events=["preemption"]))

@case(block_size=64, known_failure=BUG)
def test_fixed(kv_engine): pass

@case(block_size=80, known_failure={**BUG, "vllm": "<0.1"})
def test_out_of_range(kv_engine): pass

@case(block_size=96, refused=True)
def test_not_refused(kv_engine): pass

@case(block_size=112, engine={"blok_size": 1})
def test_typo(kv_engine): pass

@case(block_size=8)
def test_unsupported(kv_engine): pass

@case(block_size=24, required=True)
def test_required(kv_engine): pass

@case(block_size=40, required="if-present")
def test_required_if_present(kv_engine): pass

@case(block_size=176, required="if-present", needs_real_gpu=True)
def test_absent(kv_engine): pass

@case(block_size=192, required="if-present", engine={"disable_cascade_attn": False})
def test_removed_feature(kv_engine): pass

@case(block_size=128, token_budget=1)
def test_over_budget(kv_engine):
    kv_engine.check("ledger")

@case(block_size=160, needs_real_gpu=True)
def test_real_only(kv_engine):
    raise AssertionError

@case(block_size=160, required=True)
def test_on_the_same_case(kv_engine): pass

@case(block_size=144)
def test_own_assertion(kv_snapshot):
    assert kv_snapshot.max_model_len == 1
"""


def test_a_users_tests_get_the_same_outcomes_serially_and_under_xdist(kvguard, pytester):
    pytester.makepyfile(test_mine=USERS_TESTS)
    expected = {
        32: ("passed", ""),
        16: ("passed", ""),
        48: ("failed", "event-happened"),
        64: ("failed", "no longer breaks"),
        80: ("passed", ""),
        96: ("failed", "should refuse"),
        112: ("error", "no engine argument blok_size"),
        8: ("unsupported", "block_size not supported"),
        24: ("failed", "required, but is unsupported"),
        40: ("failed", "required, but is unsupported"),
        176: ("not-run", "needs a real h100"),
        192: ("not-run", "has no cascade attention"),
        128: ("error", "over the budget"),
        160: ("not-run", "needs a real h100"),
        144: ("failed", "200 == 1"),
    }
    for workers in ("-n0", "-n2"):
        cases = {case["axes"]["block_size"]: case for case in kvguard(workers).cases.values()}
        assert {size: case["outcome"] for size, case in cases.items()} == {
            size: pair[0] for size, pair in expected.items()
        }
        assert all(expected[size][1] in (case["reason"] or "") for size, case in cases.items())
