"""A schedule serves the lengths that it was made for, however it was copied, and no others."""

import kernel_calls as calls
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kernel_calls import FP8, LENGTHS, cumulative, ints, on

from pytest_kvguard.domain.errors import KernelRuleError
from pytest_kvguard.virtual_gpu import work
from pytest_kvguard.virtual_gpu.kernels import deep_gemm, flash_attention, flashmla, schedules

BATCHES = st.lists(st.integers(0, 1 << 20), min_size=1, max_size=300)


def persisted(schedule):
    """As vLLM keeps one for CUDA graphs: at the head of a larger buffer."""
    buffer = torch.full((len(schedule) + 9, *schedule.shape[1:]), 7, dtype=torch.int32)
    buffer[: len(schedule)] = schedule
    return buffer[: len(schedule)]


def flash_schedule(lengths=LENGTHS, queries=(9, 5, 1), causal=True, **settings):
    sizes = (len(lengths), max(queries), max(lengths), 4, 2, 64, ints(lengths))
    settings.update(cu_seqlens_q=cumulative(queries), page_size=16, causal=causal)
    return on(9, flash_attention.get_scheduler_metadata, *sizes, **settings)


@given(BATCHES, st.data())
def test_any_change_of_one_length_makes_a_schedule_stale(lengths, data):
    schedule = persisted(schedules.make([5], lengths))
    schedules.require_fresh("kernel", schedule, list(lengths))
    lengths[data.draw(st.integers(0, len(lengths) - 1))] += data.draw(st.integers(1, 1000))
    with pytest.raises(KernelRuleError, match="stale schedule"):
        schedules.require_fresh("kernel", schedule, lengths)


def test_flash_attention_takes_its_own_schedule():
    call = calls.flash3()
    expected = call().clone()
    assert torch.equal(call(scheduler_metadata=persisted(flash_schedule())), expected)
    assert torch.equal(call(scheduler_metadata=flash_schedule(num_splits=32), num_splits=32), expected)


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        (lambda: flash_schedule([69, 4, 128]), "made for a batch of 3 with 201 context .* 3 with 204"),
        (lambda: flash_schedule([5, 70, 129]), "made for other lengths or queries"),
        (lambda: flash_schedule(queries=(5, 9, 1)), "made for other lengths or queries"),
        (lambda: flash_schedule([70, 5], (9, 5)), "made for a batch of 2"),
        (lambda: flash_schedule().zero_(), "never filled in"),
        (lambda: flash_schedule().long(), "must be int32"),
        (lambda: flash_schedule(causal=False), "the schedule has another layout"),
        (lambda: torch.cat([flash_schedule(), ints([0])]), "shape of scheduler_metadata"),
    ],
)
def test_flash_attention_3_alone_refuses_another(schedule, message):
    with pytest.raises(KernelRuleError, match=message):
        calls.flash3()(scheduler_metadata=schedule())
    calls.flash4()(scheduler_metadata=schedule())


@pytest.mark.parametrize(
    ("settings", "size"),
    [
        ({}, 9),
        ({"num_splits": 32}, 13),
        ({"queries": (1, 1, 1)}, 5),
        ({"lengths": [9] * 5, "queries": [2] * 5}, 17),
    ],
)
def test_flash_attentions_schedule_has_the_real_size(settings, size):
    assert flash_schedule(**settings).shape == (size,)


def test_flashmla_fills_its_schedule_at_the_first_call_and_holds_later_ones_to_it():
    call = calls.flashmla_dense()
    first = call()
    holder = call.arguments["tile_scheduler_metadata"]
    assert (holder.tile_scheduler_metadata.shape, holder.num_splits.shape) == ((132, 8), (4,))
    assert torch.equal(call(), first)  # the next layer
    with pytest.raises(KernelRuleError, match="stale schedule"):
        call(cache_seqlens=ints([71, 6, 130]))
    with pytest.raises(KernelRuleError, match="stale schedule"):
        call(q=lambda q: q.repeat(1, 2, 1, 1))
    call(cache_seqlens=ints([71, 6, 130]), tile_scheduler_metadata=calls.empty_holder())


@pytest.mark.parametrize(
    ("lengths", "heads", "message"),
    [([69, 4, 128], 16, "stale schedule"), (LENGTHS, 128, "shape of tile_scheduler_metadata")],
)
def test_flashmlas_schedule_as_a_pair_of_tensors(lengths, heads, message):
    paged = calls.latents()
    tensors = (paged.query[:, None].to(FP8), paged.key_cache.to(FP8), paged.table, paged.lengths)
    right = map(persisted, flashmla.dense_schedule(paged.lengths, 16, 1))
    out, _ = on(9, flashmla.flash_mla_with_kvcache_fp8, *tensors, 512, *right, calls.SCALE)
    torch.testing.assert_close(out[:, 0].float(), paged.dense(latent=512), atol=0.25, rtol=0)
    schedule = map(persisted, flashmla.dense_schedule(ints(lengths), heads, 1))
    with pytest.raises(KernelRuleError, match=message):
        on(9, flashmla.flash_mla_with_kvcache_fp8, *tensors, 512, *schedule)


@pytest.mark.parametrize("gpu", [9, 10])
def test_deep_gemm_takes_only_its_own_schedule(gpu):
    call = calls.paged_logits(gpu)

    def schedule(length, processors=132):
        indices = call.arguments["indices"]
        return persisted(on(gpu, deep_gemm.paged_schedule, ints([[length]]), 64, processors, indices))

    assert torch.equal(call(schedule=schedule(129)), call())
    with pytest.raises(KernelRuleError, match="stale schedule"):
        call(schedule=schedule(128))
    with pytest.raises(KernelRuleError, match="shape of schedule_metadata"):
        call(schedule=schedule(129, processors=148))


def test_a_schedule_must_be_copied_whole():
    schedule = persisted(flash_schedule())
    schedule[-1] = 0
    with pytest.raises(KernelRuleError, match="only a part of the schedule"):
        calls.flash3()(scheduler_metadata=schedule)


def test_a_captured_schedule_needs_a_fixed_number_of_splits(monkeypatch):
    monkeypatch.setattr(work, "is_capturing", lambda: True)
    assert calls.flash3()(scheduler_metadata=flash_schedule(num_splits=32), num_splits=32).isfinite().all()
    with pytest.raises(KernelRuleError, match="needs num_splits"):
        calls.flash3()(scheduler_metadata=flash_schedule())
