"""A group counts as examined only if all of it was compared, on every rank."""

import pytest
from geometries import changed, gaps, healthy, judged, verdicts, with_second_group
from hypothesis import given
from hypothesis import strategies as st

from pytest_kvguard import kinds
from pytest_kvguard.domain.snapshot import CoreState, Missing
from pytest_kvguard.engine.fake import FakeEngine
from pytest_kvguard.engine.fake import geometry as fake_geometry
from pytest_kvguard.kinds.kind import Kind

FIRST, SECOND = "group:0:geometry", "group:1:geometry"
CHUNKED = Kind(
    name="in-chunks",
    classes=("ChunkedTestManager",),
    span_attribute="attention_chunk_size",
    first_read=lambda position, chunk: position - position % chunk,
)
SUITE = '[[matrix]]\nbackend = "FLASH_ATTN"\nblock_size = 64\nchecks = "geometry"\nrequired = true\n'


def with_pool(state, blocks):
    return changed(state, num_blocks=blocks, block_counts__0__value=blocks)


def unknown_second_group():
    return with_second_group(healthy(), kind="ForkManager", addresses_tokens=False)


class Renamed(FakeEngine):
    table_block_size = 64

    def start(self):
        resolved = super().start()
        group = self.ranks[0][-1].groups[0]
        group.kind, group.addresses_tokens = "ForkManager", False
        group.copies[0].value = self.table_block_size
        return resolved


class RenamedAndBroken(Renamed):
    table_block_size = 16


@pytest.mark.parametrize(
    ("engine", "waiver", "outcome"),
    [
        (Renamed, "", "error"),
        (Renamed, 'waive = ["group:0"]', "passed"),
        (RenamedAndBroken, "", "failed"),
        (RenamedAndBroken, 'waive = ["group:0"]', "failed"),
    ],
)
def test_a_renamed_manager_passes_only_if_waived_and_sound(faked, pytester, engine, waiver, outcome):
    pytester.makefile(".toml", suite=SUITE + waiver)
    ran = faked("--kvguard-suite=suite.toml", engine=engine)
    (case,) = ran.cases.values()
    assert (case["outcome"], ran.status == 0) == (outcome, outcome == "passed")
    assert "ForkManager" in case["coverage"]["reasons"][FIRST]
    assert "FullAttentionManager" in case["coverage"]["reasons"][FIRST]


def test_an_unknown_group_beside_a_known_one_is_a_gap_and_its_table_is_still_judged():
    result = judged([unknown_second_group()])
    assert (result.findings, gaps(result)) == ([], {SECOND: kinds.why_unknown("ForkManager")})
    (finding,) = judged([changed(unknown_second_group(), groups__1__copies__0__value=16)]).findings
    assert (finding.rule, finding.group) == ("block-size-agrees", 1)


@pytest.mark.parametrize(
    ("rule", "changes"),
    [
        ("kernel-block-supported", {"groups__1__builders__0__supported_sizes": [128]}),
        ("cache-holds-pool", {"groups__1__caches__1__storage_bytes": 100}),
        ("views-disjoint", {"groups__1__caches__1__offset": 0}),
    ],
)
def test_rules_that_hold_for_any_kind_apply_to_an_unknown_one(rule, changes):
    assert verdicts(changed(unknown_second_group(), **changes)) == {(rule, "error")}


@pytest.mark.parametrize(
    "changes",
    [
        {"tables__1__width": 1},  # a ring buffer, or a recurrent state
        {"groups__1__caches": [], "groups__1__builders": []},
        {"groups__1__caches__0__tokens_per_block": 1},
        {"groups__1__caches__0__spec_item_bytes": 1},
    ],
)
def test_an_unknown_kind_is_not_held_to_the_ways_of_attention(changes):
    assert verdicts(changed(unknown_second_group(), **changes)) == set()


def test_a_kind_added_to_the_table_is_judged_by_what_it_reads(monkeypatch):
    assert CHUNKED.name not in kinds.KINDS
    monkeypatch.setitem(kinds.KINDS, CHUNKED.name, CHUNKED)
    assert kinds.of_class("ChunkedTestManager") is CHUNKED
    assert "ChunkedTestManager" in kinds.why_unknown("ForkManager")

    def chunked(blocks):
        return with_pool(changed(healthy(), groups__0__kind=CHUNKED.name, groups__0__span=384), blocks)

    result = judged([chunked(blocks=7)])  # one chunk, and the null block
    assert (result.findings, gaps(result), list(result.examined)) == ([], {}, [FIRST])
    assert verdicts(chunked(blocks=6)) == {("pool-holds-request", "error")}
    assert ("table-covers-length", "error") in verdicts(changed(chunked(blocks=7), tables__0__width=15))


@given(st.sampled_from([*kinds.KINDS.values(), CHUNKED]), st.integers(1, 200), st.integers(1, 200))
def test_the_widest_read_is_the_widest_of_any_position(kind, length, span):
    span = span if kind.span_attribute else 0
    reads = [position - kind.first_read(position, span) + 1 for position in range(length)]
    assert kind.widest_read(length, span) == max(reads)


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"tables": []}, "its block table"),
        ({"groups__0__copies": []}, "its table's block size"),
        ({"groups__0__caches": []}, "its KV tensors"),
        ({"groups__0__builders": []}, "its metadata builders"),
        ({"groups__0__builders__0__layers": []}, "its metadata builders"),
        ({"lengths": []}, "max_model_len"),
        ({"buffers": []}, "batch buffers"),
        ({"block_counts": []}, "the runner's block count"),
        ({"groups": []}, "did not find it on rank"),
        ({"missing": [Missing(reason="a buffer is gone", group=0)]}, "a buffer is gone"),
        ({"missing": [Missing(reason="a length is gone")]}, "a length is gone"),
    ],
)
def test_whatever_is_not_found_on_any_rank_is_a_gap(rank, changes, reason):
    states = [healthy(), healthy(rank=1)]
    changed(states[rank], **changes)
    result = judged(*([state] for state in states), core=fake_geometry.core(healthy()))
    assert result.findings == []
    assert reason in gaps(result)[FIRST]


def test_a_gap_in_one_group_leaves_the_other_examined():
    state = changed(with_second_group(healthy(), kind="sliding", span=64), groups__1__caches=[])
    result = judged([state])
    assert list(gaps(result)) == [SECOND]
    assert result.examined[FIRST] > 0


def test_a_scheduler_that_was_not_read_is_a_gap():
    assert "the scheduler's block count" in gaps(judged([healthy()], core=CoreState()))[FIRST]


def test_a_group_that_only_the_scheduler_has_is_a_gap():
    core = fake_geometry.core(with_second_group(healthy()))
    assert list(gaps(judged([healthy()], core=core))) == [SECOND]


def test_a_pipeline_stage_need_not_hold_a_groups_layers_but_one_must():
    def bare(rank):
        return changed(healthy(rank=rank), groups__0__has_layers=False, groups__0__caches=[])

    assert gaps(judged([healthy()], [bare(1)])) == {}
    assert gaps(judged([bare(0)], [bare(1)])) == {FIRST: "no rank holds a layer of it"}


def test_a_plugins_builder_is_judged_as_far_as_it_is_found_and_noted():
    result = judged([changed(healthy(), groups__0__builders__0__is_known=False)])
    assert gaps(result) == {}
    assert "does not know Builder" in result.notes[0]
    assert judged([healthy()]).notes == []


def test_each_rule_records_the_places_that_it_compared():
    compared = judged([healthy()], [healthy(rank=1)]).compared
    assert compared >= {
        ("block-size-agrees", "table.block_size"),
        ("block-size-agrees", "builder.page_size of Builder"),
        ("block-size-agrees", "layer1"),
        ("kernel-block-supported", "builder of Builder"),
        ("table-covers-length", "table"),
        ("buffer-matches-table", "builder.rows of Builder"),
        ("buffers-cover-batch", "builder.pages of Builder"),
        ("pool-holds-request", "num_blocks"),
        ("cache-holds-pool", "layer1"),
        ("cache-dtype-agrees", "layer1"),
        ("views-disjoint", "layer1"),
        ("length-agrees", "graphs.max_model_len"),
        ("ranks-agree", "table"),
    }
    without = judged([changed(healthy(), groups__0__builders__0__buffers=[])]).compared
    assert {"buffer-matches-table", "ranks-agree"}.isdisjoint(rule for rule, _ in without)


def test_only_selected_backends_of_the_target_are_listed():
    state = healthy()
    builder = state.groups[0].builders[0]
    state.groups[0].builders += [
        builder.model_copy(update={"backend": "TOKEN_PICKER", "is_selectable": False}),
        builder.model_copy(update={"backend": "TRITON_MLA", "drafts": True}),
        builder.model_copy(update={"backend": "ACME_WITH_INDEXER"}),
    ]
    assert state.backends == ["FLASHINFER_MLA", "ACME_WITH_INDEXER"]
