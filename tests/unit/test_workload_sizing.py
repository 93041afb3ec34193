"""On a healthy scheduler with any legal settings, a workload does what it aims at or says why it cannot."""

import dataclasses
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_kvguard.checks import events, hits
from pytest_kvguard.domain.schedule import Sizes, Trace
from pytest_kvguard.engine.fake.scheduler import STEP_LIMIT, Scheduler
from pytest_kvguard.workloads import demands, general
from pytest_kvguard.workloads.builder import MisfitError


class FreesHeadFirst(Scheduler):
    def free_blocks(self, blocks):
        self.free += blocks


class EvictsNewestFirst(Scheduler):
    """The least helpful order that is legal."""

    def free_blocks(self, blocks):
        self.free[:0] = blocks


class KeepsTheDraftersBlock(Scheduler):
    """Its hits are longer than the least that is due."""

    def find_hit(self, tokens):
        sizes, self.sizes = self.sizes, dataclasses.replace(self.sizes, drafter=None)
        hit, self.sizes = super().find_hit(tokens), sizes
        return hit


HEALTHY = [Scheduler, FreesHeadFirst, EvictsNewestFirst, KeepsTheDraftersBlock]
FEATURES = [(), ("lora", "embeddings", "sleep", "structured-output"), ("connector",)]


@st.composite
def legal_sizes(draw):
    block = draw(st.sampled_from([16, 16, 32, 48, 64, 128, 512]))
    length = max(block * draw(st.integers(1, 12)) + draw(st.sampled_from([0, 0, 1, 9])), 32)
    chunked = draw(st.sampled_from([True, True, True, False]))
    drafter = draw(st.sampled_from([None, None, "ngram", "mtp"]))
    step_tokens = draw(st.sampled_from([4, 8, 19, 32, 128, 512, 8192])) if chunked else length
    return Sizes(
        block_size=block,
        kernel_block_size=16,
        max_model_len=length,
        usable_blocks=(length + block - 1) // block + draw(st.sampled_from([0, 0, 1, 2, 500])),
        max_num_seqs=min(draw(st.sampled_from([1, 2, 3, 8])), step_tokens),
        step_tokens=max(step_tokens, length // 200),
        vocabulary=512,
        prefix_caching=draw(st.sampled_from([True, True, True, False])),
        chunked_prefill=chunked,
        drafter=drafter,
        drafts=draw(st.sampled_from([1, 2, 3, 7])) if drafter else 0,
        prompt_lookup=draw(st.sampled_from([1, 3, 5])),
        long_prefill_token_threshold=draw(st.sampled_from([0, 0, 2, 7, 16, 100])) if chunked else 0,
        features=frozenset(draw(st.sampled_from(FEATURES))),
        recomputes_failed_loads=draw(st.booleans()),
    )


@settings(max_examples=250)
@given(legal_sizes(), st.sampled_from(HEALTHY), st.booleans())
def test_a_workload_that_fits_raises_no_false_alarm(sizes, scheduler_class, is_frugal):
    ran = 0
    for name in general.ALL.keys() - {"cascade"}:  # which is the runner's to choose
        try:
            workload = general.build(name, sizes, 0, is_frugal)
        except MisfitError:
            continue
        demands.require_valid(workload, sizes, events.EVENTS)
        demands.require_possible(workload, sizes)
        assert served(workload, sizes, scheduler_class=scheduler_class) == []
        ran += 1
    assert ran >= 3


@pytest.mark.parametrize("drafter", ["ngram", "mtp"])
@pytest.mark.parametrize("name", ["prefix-hits", "structured-output"])
def test_no_hit_is_due_on_a_block_that_a_neighbour_may_take(name, drafter):
    asked = {"drafter": drafter, "drafts": 3, "prompt_lookup": 1, "features": frozenset({name})}
    for block in range(8, 17):
        sizes = Sizes(block, block, 200, 50, 8, 32, 512, long_prefill_token_threshold=7, **asked)
        assert served(general.build(name, sizes, 0), sizes, scheduler_class=EvictsNewestFirst) == []


def test_contexts_in_chunks_are_owed_no_block_that_a_drafter_gives_up():
    sizes = Sizes(16, 16, 521, 200, 12, 256, 512, drafter="mtp", drafts=1, context_workspace=1024)
    assert served(general.build("context-chunks", sizes, 0), sizes, scheduler_class=EvictsNewestFirst) == []


@settings(max_examples=25)
@given(
    st.sampled_from([16, 64, 128]),
    st.sampled_from([1100, 2048, 4200]),
    st.sampled_from([1, 128, 512]),
    st.sampled_from([None, "ngram", "mtp"]),
)
def test_each_workload_fits_an_engine_of_productions_size_and_meets_its_aim(
    block, length, threshold, drafter
):
    speculation = {"drafter": drafter, "drafts": 3 * bool(drafter), "prompt_lookup": 3}
    sizes = Sizes(block, block, length, 2000, 136, 2304, 512, decode_threshold=threshold, **speculation)
    for name in set(general.AT_SCALE) - {"speculation"}:
        assert served(general.build(name, sizes, 0), sizes) == []


@pytest.mark.parametrize("drafts", range(8))
def test_the_smallest_draining_batch_has_a_step_between_two_capture_sizes(drafts):
    sizes = Sizes(16, 16, 512, 200, 8, 128, 512, drafter="mtp" if drafts else None, drafts=drafts)
    count, decode = len(general.build("draining-batch", sizes, 0, True).requests), drafts + 1
    captured = {math.ceil(size / decode) for size in (1, 4, 8, 32, 128)}
    assert set(range(1, count + 1)) - captured


class DraftsOneToken(Scheduler):
    def _propose(self, running):
        return [self.sizes.drafted_token] * self.sizes.drafts


@given(legal_sizes(), st.integers(1, 7))
def test_a_batch_drains_in_few_steps_whichever_drafts_it_takes(sizes, drafts):
    sizes = dataclasses.replace(sizes, drafter="eagle", drafts=drafts, drafted_token=0)
    try:
        workload = general.build("draining-batch", sizes, 0)
    except MisfitError:
        return
    assert served(workload, sizes, scheduler_class=DraftsOneToken) == []
    scheduler = DraftsOneToken(sizes)
    scheduler.run(workload)
    if sizes.chunk_tokens > drafts:  # or a step has no room to accept them all
        assert len(scheduler.steps) <= 5 * len(workload.requests) + 4
        batches = [len(step.scheduled) for step in scheduler.steps]
        assert set(batches[batches.index(max(batches)) :]) == set(range(1, len(workload.requests) + 1))
    assert {0 in done.tokens for done in scheduler.completions.values()} == {True, False}


@pytest.mark.parametrize(("drafts", "length"), [(3, 40), (15, 128)])
def test_a_short_length_makes_a_draining_batch_smaller(drafts, length):
    sizes = Sizes(16, 16, length, 200, 8, 128, 512, drafter="eagle", drafts=drafts, drafted_token=0)
    assert len(general.build("draining-batch", sizes, 0).requests) >= 3


@pytest.mark.parametrize("step", [2048, 2049, 2100, 2304])
def test_whole_prompts_fill_a_large_step(step):
    sizes = Sizes(16, 16, 2048, 2000, 12, step, 512, chunked_prefill=False)
    assert served(general.build("large-step", sizes, 0), sizes) == []


@pytest.mark.parametrize(("seats", "fits"), [(12, True), (8, False)])
def test_contexts_overflow_the_workspace_or_the_workload_says_why_not(seats, fits):
    sizes = Sizes(32, 32, 256, 200, seats, 96, 512, context_workspace=2048)
    if fits:
        assert served(general.build("context-chunks", sizes, 0), sizes) == []
    else:
        with pytest.raises(MisfitError, match="to overflow 2048 tokens"):
            general.build("context-chunks", sizes, 0)


@pytest.mark.parametrize(
    ("name", "smaller"),
    [
        ("large-step", {"step_tokens": 2000}),
        ("many-requests", {"max_num_seqs": 100}),
        ("unequal-contexts", {"max_num_seqs": 1}),
    ],
)
def test_a_scheduler_that_takes_less_than_it_was_given_misses_the_aim(name, smaller):
    sizes = Sizes(16, 16, 2048, 2000, 136, 2304, 512)
    (finding,) = served(general.build(name, sizes, 0), sizes, dataclasses.replace(sizes, **smaller))
    assert (finding.rule, name in finding.message) == ("event-happened", True)


def served(workload, sizes, schedulers_sizes=None, scheduler_class=Scheduler):
    scheduler = scheduler_class(schedulers_sizes or sizes)
    scheduler.run(workload)
    told = {"ending": scheduler.ending, "interrupted": scheduler.interrupted}
    trace = Trace(list(scheduler.completions.values()), scheduler.steps, STEP_LIMIT, **told)
    return events.check(workload, trace, sizes) + hits.check(workload, trace, sizes)


@pytest.mark.parametrize("block", [16, 32, 64])
@pytest.mark.parametrize("name", ["eviction", "preemption"])
def test_a_held_back_pool_is_cheap_whatever_the_real_one_holds(name, block):
    sizes = Sizes(block, block, 163_840, 2_000_000, 8, 128, 512)
    workload = general.build(name, sizes, 0)
    assert workload.pool_blocks <= 3
    assert workload.tokens <= 300


def test_a_held_back_pool_has_blocks_for_each_group():
    one = Sizes(32, 16, 2048, 500, 8, 128, 512)
    three = dataclasses.replace(one, groups=3, group_block_sizes=(32, 32, 16))
    assert [general.build("preemption", sizes, 0).pool_blocks for sizes in (one, three)] == [3, 12]
