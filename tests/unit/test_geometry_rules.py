import pytest
from geometries import changed, gaps, healthy, judged, verdicts

from pytest_kvguard.domain import snapshot
from pytest_kvguard.domain.snapshot import BlockSizeCopy, CoreState, LengthCopy, SizeCopy

SLIDING = {"groups__0__kind": "sliding", "groups__0__span": 64}


@pytest.mark.parametrize(("block", "kernel"), [(32, 32), (64, 64), (128, 64), (256, 32)])
def test_healthy_geometry_raises_nothing(block, kernel):
    result = judged([healthy(block, kernel)])
    assert (result.findings, gaps(result), list(result.examined)) == ([], {}, ["group:0:geometry"])


@pytest.mark.parametrize(
    ("rule", "changes"),
    [
        ("block-size-agrees", {"groups__0__copies__0__value": 16}),
        ("block-size-agrees", {"groups__0__builders__0__copies__0__value": 32}),
        ("block-size-agrees", {"groups__0__caches__1__tokens_per_block": 128}),
        ("block-size-agrees", {"groups__0__kernel_block_size": 48}),
        ("kernel-block-supported", {"groups__0__builders__0__supported_sizes": [128]}),
        ("table-covers-length", {"tables__0__width": 15, "groups__0__builders__0__buffers__0__size": 15}),
        ("buffer-matches-table", {"groups__0__builders__0__buffers__0__size": 17}),
        ("buffer-matches-table", {"groups__0__builders__0__buffers__1__size": 15}),
        ("buffers-cover-batch", {"groups__0__builders__0__buffers__2__size": 127}),
        ("buffers-cover-batch", {"buffers__0__size": 7}),
        ("buffers-cover-batch", {"buffers__1__size": 127}),
        ("buffers-cover-batch", {"buffers__2__size": 1023}),
        ("pool-holds-request", {"num_blocks": 16, "block_counts__0__value": 16}),
        ("cache-holds-pool", {"num_blocks": 18, "block_counts__0__value": 18}),
        ("cache-holds-pool", {"groups__0__caches__1__storage_bytes": 100}),
        ("cache-dtype-agrees", {"groups__0__caches__0__spec_item_bytes": 1}),
        ("views-disjoint", {"groups__0__caches__1__offset": 0}),
        ("views-disjoint", {"groups__0__caches__0__strides": [32 * 576, 576, 1]}),
        ("length-agrees", {"lengths__0__value": 2048}),
        ("length-agrees", {"lengths__2__value": 512}),
        ("length-agrees", {"lengths__1__value": 2048, "graphs": True}),
        ("window-agrees", {**SLIDING, "groups__0__layer_spans": {"layer0": 64, "layer1": 65}}),
        ("window-agrees", {**SLIDING, "groups__0__layer_spans": {"layer0": 0}}),
    ],
)
def test_each_rule_fires_alone(rule, changes):
    assert verdicts(changed(healthy(), **changes)) == {(rule, "error")}


@pytest.mark.parametrize(
    "changes",
    [
        {"groups__0__builders__0__buffers__1__size": 64},
        {"groups__0__builders__0__supported_sizes": [], "groups__0__builders__0__supported_multiples": [16]},
        {"groups__0__caches__1__offset": 0, "groups__0__caches__1__shared": True},
        {"lengths__3__value": 512},
        {**SLIDING, "groups__0__layer_spans": {"layer0": 64, "layer1": 32}},
        {"buffers__2__size": 2048},
    ],
)
def test_legitimate_differences_raise_nothing(changes):
    assert verdicts(changed(healthy(), **changes)) == set()


@pytest.mark.parametrize("copy", [1, 2, 3])
def test_a_stale_length_that_nothing_reads_is_a_warning(copy):
    assert verdicts(changed(healthy(), **{f"lengths__{copy}__value": 2048})) == {("length-agrees", "warning")}


def test_placeholders_of_early_stages_are_not_judged():
    early = changed(healthy(stage=snapshot.CREATED), groups__0__copies__0__value=16)
    assert verdicts(early, healthy()) == set()


def test_a_table_left_wide_by_auto_fit_is_an_error_only_with_a_consumer():
    stages = [
        healthy(length=2048, stage=snapshot.CREATED),
        changed(healthy(length=2048, stage=snapshot.AUTO_FIT), max_model_len=1024),
    ]
    final = changed(healthy(), tables__0__width=32)
    message = next(f for f in judged([*stages, final]).findings if f.rule == "buffer-matches-table").message
    assert "block table   32   table" in message
    assert "buffer        16   builder.rows" in message
    assert "from 2048 to 1024 at stage auto-fit" in message
    assert verdicts(*stages, changed(final, groups__0__builders__0__buffers=[])) == {
        ("table-covers-length", "warning")
    }


@pytest.mark.parametrize(
    ("rule", "core"),
    [
        ("length-agrees", CoreState(lengths=[LengthCopy(label="s", where="s", value=2048, use="read")])),
        ("cache-holds-pool", CoreState(block_counts=[SizeCopy(label="s", where="s", value=18)])),
        ("pool-holds-request", CoreState(block_counts=[SizeCopy(label="s", where="s", value=16)])),
        (
            "block-size-agrees",
            CoreState(block_sizes=[BlockSizeCopy(label="s", where="s", value=16, unit="block")]),
        ),
    ],
)
def test_the_schedulers_copies_count_too(rule, core):
    assert verdicts(healthy(), core=core) == {(rule, "error")}


def test_a_rank_that_differs_is_named():
    assert judged([healthy()], [healthy(rank=1)]).findings == []
    (finding,) = judged([healthy()], [healthy(length=2048, rank=1)]).findings
    assert (finding.rule, finding.rank) == ("ranks-agree", 1)


@pytest.mark.parametrize(
    ("chunk", "size", "facts"),
    [(0, 8, None), (0, 7, ()), (64, 17, None), (64, 16, ("chunk-rows",)), (64, 7, ())],
)
def test_a_buffer_of_rows_has_one_for_each_request_or_each_chunk(chunk, size, facts):
    """Only a buffer that would do without chunks is vllm#49980."""
    state = healthy()
    builder = state.groups[0].builders[0]
    builder.chunk = chunk
    builder.buffers.append(snapshot.Buffer(where="builder.lengths", size=size, holds="rows"))
    found = [(finding.rule, finding.facts) for finding in judged([state]).findings]
    assert found == ([] if facts is None else [("buffers-cover-batch", facts)])
