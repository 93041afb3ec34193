"""A finding's history, its map, and the scheduler's blocks beside the worker's."""

import types

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pytest_kvguard.checks import story
from pytest_kvguard.checks.story import block_map
from pytest_kvguard.domain.findings import Finding
from pytest_kvguard.domain.history import AFTER, RUNNING, SCHEDULING, Event
from pytest_kvguard.inside.ledger.accesses import side_by_side
from pytest_kvguard.support import event_log

EVENTS = st.lists(
    st.builds(
        Event,
        step=st.integers(1, 60),
        phase=st.sampled_from([SCHEDULING, RUNNING, AFTER]),
        action=st.sampled_from(["allocated", "reused", "written", "cached", "evicted", "freed"]),
        request=st.sampled_from(["a", "b", None]),
        blocks=st.lists(st.integers(1, 30), min_size=1, max_size=4).map(tuple),
        lines=st.just(("vllm/pool.py:1 act",)),
    ),
    max_size=80,
).map(lambda events: sorted(events, key=lambda event: (event.step, event.phase)))


def finding(**place):
    return Finding(check="ledger", rule="read-holds-chain", message="A wrong slot.", **place)


@given(EVENTS, st.integers(1, 60), st.integers(1, 30))
def test_a_history_is_short_in_order_and_ends_with_the_last_act_before_the_access(events, step, block):
    earlier = [each for each in events if block in each.blocks and (each.step, each.phase) < (step, AFTER)]
    told = story.told(finding(step=step, request="a", block=block), events)
    moments = [(each.step, each.phase) for each in told.history]
    assert moments == sorted(moments)
    assert len(moments) <= 12
    if earlier:
        assert {each.blocks[0] for each in told.history} == {block}
        assert (told.history[-1].step, told.history[-1].action) == (earlier[-1].step, earlier[-1].action)
        assert told.message.count("pool.py:1 act") == len(moments)


@given(EVENTS.filter(bool), st.integers(1, 60), st.integers(1, 30))
def test_a_map_is_bounded_and_always_holds_the_bad_access(events, step, block):
    drawn = block_map.around(finding(step=step, request="a", block=block), events)
    assert (block in drawn.blocks, step in drawn.steps) == (True, True)
    assert len(drawn.blocks) <= 20
    assert [len(row) for row in drawn.holders] == [len(drawn.steps)] * len(drawn.blocks)


def test_a_map_says_whose_events_it_cut_and_keeps_those_of_both_blocks_of_a_finding():
    early = [Event(1, SCHEDULING, "allocated", "a", (block,)) for block in (1, 2, 3)]
    busy = [Event(2, RUNNING, "written", "a", (4,))] * 200
    about = finding(step=2, block=1, source_block=2)
    drawn = block_map.around(about, early + busy)
    assert (drawn.cut_blocks, drawn.events[:3]) == ([3], [*early[:2], busy[0]])
    assert block_map.around(about, early + busy[1:]).cut_blocks == []


def test_a_block_is_held_from_its_allocation_through_the_step_after_which_it_is_freed():
    events = [
        Event(1, SCHEDULING, "allocated", "a", (5,)),
        Event(2, SCHEDULING, "reused", "b", (5,)),
        Event(2, AFTER, "freed", "a", (5,)),
        Event(4, SCHEDULING, "freed", "b", (5,)),
    ]
    assert block_map.around(finding(step=4, block=5), events).holders == [[["a"], ["a", "b"], ["b"], []]]


def test_the_workers_row_is_shown_in_the_schedulers_blocks_around_the_difference():
    group = types.SimpleNamespace(chunk=0, block_size=32, kernel_block_size=16, kernel_block_stride=2)
    owned = list(range(100, 140))
    row = np.array([2 * block + half for block in owned for half in (0, 1)])
    row[60:62] = 14, 15
    scheduler, worker = side_by_side(owned, row, group, block=7).splitlines()
    assert "(from column 24) 124 125 126 127 128 129 130 131" in scheduler
    assert "(from column 24) 124 125 126 127 128 129   7 131" in worker


def test_events_outlive_a_crash_in_the_middle_of_a_line(tmp_path):
    written, taken = Event(1, RUNNING, "written", "a", (5,)), Event(1, SCHEDULING, "allocated", "a", (5,))
    event_log.EventLog(tmp_path, "rank0").add([written])
    event_log.EventLog(tmp_path, event_log.SCHEDULER).add([taken])
    with (tmp_path / "rank0.events").open("a") as file:
        file.write('[[2, 1, "writ')
    assert event_log.read(tmp_path, rank=0) == [taken, written]
