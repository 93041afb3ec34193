"""`ignores-later-tokens`, for a leak that is far inside the reference's tolerance."""

import pytest
from fakes import OnRealGpu, examined, rules

from pytest_kvguard.engine.fake import FakeEngine

CASE = {"checks": ("logprobs",), "workloads": ("scored-prompt",), "eager": True, "reference": "cold-prefill"}
COMPARED = "positions_before_a_change"


def leaking(applies, base=FakeEngine):
    """A position sees the next token in each chunk for which `applies(context, tokens)` holds."""

    class Leaking(base):
        def run(self, workload, mode):
            trace = super().run(workload, mode)
            by_name = {done.name: done for done in trace.completions}
            for share in (share for step in trace.steps for share in step.scheduled):
                done = by_name[share.request]
                if done.prompt_logprobs and applies(share.computed, share.tokens):
                    for position in range(share.computed, share.computed + share.tokens - 1):
                        done.prompt_logprobs[position][0] -= 1e-5 * done.prompt[position + 1]
            return trace

    return Leaking


def test_a_causal_engine_passes():
    record = examined(**CASE)
    assert rules(record) == []
    assert record.metrics[COMPARED] > 100


@pytest.mark.parametrize(
    "applies",
    [
        lambda context, _tokens: not context,
        lambda context, tokens: context and tokens == 2,
        lambda context, tokens: context and 2 < tokens < 16,
        lambda context, tokens: context and tokens > 16,
    ],
)
def test_a_leak_in_one_shape_of_chunk_is_found(applies):
    assert rules(examined(leaking(applies), **CASE)) == ["ignores-later-tokens"]


def test_a_real_gpu_is_not_held_to_the_same_rounding():
    record = examined(leaking(lambda *_: True, OnRealGpu), **CASE)
    assert rules(record) == []
    assert COMPARED not in record.metrics
