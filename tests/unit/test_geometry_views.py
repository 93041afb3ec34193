"""Overlap between views is decided exactly, whatever their layout."""

import itertools
import math

import pytest
from geometries import changed, gaps, healthy, judged, verdicts, with_second_group
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_kvguard.checks.geometry import regions
from pytest_kvguard.checks.geometry.regions import Axis, Region

OVERLAP = {("views-disjoint", "error")}
AXES = st.lists(st.builds(Axis, st.integers(1, 4), st.integers(0, 24)), min_size=1, max_size=4).map(tuple)
REGIONS = st.builds(Region, st.integers(0, 30), AXES)


def cells(region):
    """Each element's row and byte."""
    strides = [axis.stride for axis in region.axes]
    return [
        (indices[0], region.start + sum(map(math.prod, zip(indices, strides, strict=True))))
        for indices in itertools.product(*(range(axis.size) for axis in region.axes))
    ]


def shared(first, second):
    theirs = set(cells(second))
    rows = range(second.axes[0].size)
    return {(byte, row, other) for row, byte in cells(first) for other in rows if (other, byte) in theirs}


@settings(max_examples=300)
@given(REGIONS, REGIONS, st.booleans())
def test_two_regions_overlap_just_when_brute_force_says_so(first, second, rows_are_alike):
    if rows_are_alike:
        second = Region(second.start, (Axis(second.axes[0].size, first.axes[0].stride), *second.axes[1:]))
    anywhere = shared(first, second)
    across = {(byte, row, other) for byte, row, other in anywhere if row != other}
    assert regions.overlap(first, second) in (anywhere or {None})
    assert regions.overlap_across_rows(first, second) in (across or {None})


@settings(max_examples=300)
@given(REGIONS)
def test_a_region_overlaps_itself_just_when_brute_force_says_so(region):
    covered = [byte for _, byte in cells(region)]
    found = regions.overlap_within(region)
    assert (found is None) == (len(set(covered)) == len(covered))
    assert found is None or covered.count(found.byte) > 1


def laid_out(order, blocks=17):
    """Two layers of K and V with four heads, in memory in that order, outermost first."""
    sizes = {"L": 2, "K": 2, "B": blocks, "N": 64, "H": 4, "D": 8}
    strides = {name: math.prod(sizes[each] for each in order[order.index(name) + 1 :]) for name in order}
    state = changed(healthy(), num_blocks=blocks, block_counts__0__value=blocks)
    for layer, cache in enumerate(state.groups[0].caches):
        cache.shape, cache.strides = [sizes[name] for name in "KBNHD"], [strides[name] for name in "KBNHD"]
        cache.block_axis, cache.blocks, cache.offset = 1, blocks, layer * strides["L"] * 2
        cache.storage_bytes = math.prod(sizes.values()) * 2
    return state


@pytest.mark.parametrize("blocks", [40, 1_000_003])
def test_every_order_of_axes_is_decided(blocks):
    for order in itertools.permutations("LKBNH"):
        result = judged([with_second_group(laid_out((*order, "D"), blocks), kind="sliding", span=1)])
        assert (result.findings, gaps(result)) == ([], {}), order
        assert verdicts(changed(laid_out((*order, "D"), blocks), groups__0__caches__1__offset=0)) == OVERLAP


def test_one_shared_item_in_the_last_block_is_found():
    state = laid_out("LKBNHD")
    state.groups[0].caches[1].offset -= 2
    (finding,) = judged([state]).findings
    assert "block 16, byte 139263" in finding.message
    assert "block 0, byte 139263" in finding.message


def test_groups_may_share_bytes_only_under_one_block_id():
    def two_groups():
        state = with_second_group(laid_out("BLKNHD", blocks=40), kind="sliding", span=64)
        del state.groups[1].caches[1]
        return state

    assert verdicts(two_groups()) == set()
    assert verdicts(changed(two_groups(), groups__1__caches__0__offset=2)) == set()
    assert verdicts(changed(two_groups(), groups__1__caches__0__strides=[2048, 4096, 32, 8, 1])) == OVERLAP


def packed(second_starts_at, kernel_blocks=8 * 4 + 2):
    """Each block holds two kernel blocks of one layer, and then two of the other."""
    state, kernel_block_bytes = healthy(block=128, kernel=64), 64 * 576 * 2
    for cache, start in zip(state.groups[0].caches, (0, second_starts_at), strict=True):
        cache.shape[0] = cache.blocks = kernel_blocks
        cache.kernel_block_stride, cache.offset = 4, start * kernel_block_bytes
    return state


def test_packed_kernel_blocks_cover_only_their_own_bytes():
    assert verdicts(packed(second_starts_at=2)) == set()
    assert verdicts(packed(second_starts_at=1)) == OVERLAP
    assert verdicts(packed(second_starts_at=2, kernel_blocks=33)) == {("cache-holds-pool", "error")}


def test_views_that_cannot_be_told_apart_are_a_gap():
    state = healthy()
    cache = state.groups[0].caches[0]
    # Like a subset sum: many axes, with strides of one magnitude.
    cache.shape = [17, *[2] * 30]
    cache.strides = [1 << 70, *[(1 << 60) + 3**axis for axis in range(30)]]
    cache.storage, cache.storage_bytes = 2, 1 << 80
    result = judged([state])
    assert result.findings == []
    assert "layer0 are too irregular" in gaps(result)["group:0:geometry"]
