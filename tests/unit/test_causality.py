"""`ignores-later-tokens`, for a leak that is far inside the reference's tolerance."""

import dataclasses

import pytest
from fakes import OnRealGpu, WrongSlot, examined, rules, started

from pytest_kvguard.checks.logprobs import comparison
from pytest_kvguard.domain.result import Result
from pytest_kvguard.engine.fake import FakeEngine
from pytest_kvguard.engine.fake.scheduler import Scheduler
from pytest_kvguard.matrix.case import Case

CASE = {"checks": ("logprobs",), "workloads": ("scored-prompt",), "eager": True, "reference": "cold-prefill"}
COMPARED = "scored_pairs"


def leaking(applies, base=FakeEngine):
    """A position sees the next token wherever `applies(context, tokens, row)` holds."""

    class Leaking(base):
        def run(self, workload, mode):
            trace = super().run(workload, mode)
            by_name = {done.name: done for done in trace.completions}
            for share in (share for step in trace.steps for share in step.scheduled):
                done = by_name[share.request]
                for row, position in enumerate(range(share.computed, share.computed + share.tokens - 1)):
                    if done.prompt_logprobs and applies(share.computed, share.tokens, row):
                        done.prompt_logprobs[position][0] -= 2e-4 * done.prompt[position + 1]
            return trace

    return Leaking


def test_a_causal_engine_passes():
    record = examined(**CASE)
    assert rules(record) == []
    assert record.metrics[COMPARED] >= 6


@pytest.mark.parametrize(
    "applies",
    [
        lambda context, tokens, _row: not context and tokens < 16,
        lambda context, _tokens, row: not context and row > 16,
        lambda context, tokens, _row: context and tokens == 2,
        lambda context, tokens, _row: context and 2 < tokens < 16,
        lambda context, tokens, row: context and tokens > 16 and not row,
        lambda context, _tokens, row: context and row > 16,
    ],
)
def test_a_leak_in_one_shape_of_chunk_is_found(applies):
    assert rules(examined(leaking(applies), **CASE)) == ["ignores-later-tokens"]


def test_a_real_gpu_is_not_held_to_the_same_rounding():
    record = examined(leaking(lambda *_: True, OnRealGpu), **CASE)
    assert rules(record) == []
    assert COMPARED not in record.metrics


def test_a_finding_of_the_ledger_does_not_stand_in_for_the_pairs():
    assert "ignores-later-tokens" in rules(examined(leaking(lambda *_: True, WrongSlot), **CASE))


def test_the_workload_of_a_leak_shows_it_again():
    examiner = started(leaking(lambda *_: True), **CASE)
    examination, ask = examiner.examination, Case(**CASE).ask
    examiner.carry_out("logprobs", ask)
    (finding,) = examiner.record.findings
    again = Result()
    comparison.compare(examination, ask, examination.run(examination.origins[finding].workload), again)
    assert again.findings == [finding]


def test_a_later_chunk_is_reached_though_the_limit_on_a_chunk_is_lifted():
    class Unlimited(Scheduler):
        def __init__(self, sizes):
            super().__init__(dataclasses.replace(sizes, long_prefill_token_threshold=0))

    class Lifting(leaking(lambda context, tokens, _row: context and tokens < 16)):
        scheduler_class = Unlimited

    engine = {"long_prefill_token_threshold": 48}
    assert rules(examined(Lifting, engine=engine, **CASE)) == ["ignores-later-tokens"]
