"""Each axis verifies that the engine was built as asked."""

import dataclasses

import pytest
from fakes import OnRealGpu, rules, started

from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.engine.fake import FakeEngine
from pytest_kvguard.matrix import axes
from pytest_kvguard.matrix.case import Case


def built_as(base=FakeEngine, resolved=None, **otherwise):
    """An engine that builds itself with other values than its case asks for."""

    class Misbuilt(base):
        def __init__(self, case):
            super().__init__(case.replace(**otherwise))

        def start(self):
            return dataclasses.replace(super().start(), **(resolved or {}))

    return Misbuilt


class NoGraphs(OnRealGpu):
    captures = False


NGRAM = {"drafter": "ngram", "drafts": 3}
MISBUILT = [
    ("gpu", {"gpu": "b200"}, built_as(gpu="h100")),
    ("model", {"model": "tiny-mla"}, built_as(model="tiny-gqa")),
    ("model", {}, built_as(engine={"dtype": "bfloat16"})),
    ("backend", {"backend": "TRITON_ATTN"}, built_as(backend="FLASH_ATTN")),
    ("block_size", {"block_size": 16}, built_as(block_size=64)),
    ("block_size", {"block_size": 16, "model": "tiny-sliding"}, built_as(block_size=64)),
    ("length", {"length": "full"}, built_as(length="reduced:512")),
    ("length", {"length": "reduced:512"}, built_as(length="reduced:1024")),
    ("length", {"length": "autofit"}, built_as(length="full")),
    ("length", {"length": "autofit"}, built_as(length="autofit:1984")),
    ("length", {"length": "autofit:256"}, built_as(length="autofit:1984")),
    ("length", {"length": "autofit:256"}, built_as(length="autofit:240")),
    ("runner", {"runner": "v1"}, built_as(runner="v2")),
    ("tensor_parallel", {"tensor_parallel": 2}, built_as(tensor_parallel=1)),
    ("speculation", {"speculation": "ngram"}, built_as(speculation="none")),
    ("speculation", {"speculation": "ngram"}, built_as(resolved={**NGRAM, "drafts": 1})),
    ("speculation", {"speculation": "mtp"}, built_as(resolved={**NGRAM, "drafts": 2})),
    ("speculation", {}, built_as(resolved=NGRAM)),
    ("speculation", {"engine": {"speculative_config": {"method": "ngram"}}}, built_as(engine={})),
    ("speculation", {"engine": {"spec_method": "ngram_gpu", "spec_tokens": 3}}, built_as(resolved=NGRAM)),
    ("core", {"core": "separate"}, built_as(core="shared")),
    ("kv_cache_dtype", {}, built_as(kv_cache_dtype="fp8", engine={"dtype": "float16"})),
    (
        "kv_cache_dtype",
        {},
        built_as(kv_cache_dtype="fp8", engine={"dtype": "float16"}, resolved={"kv_cache_dtype": "auto"}),
    ),
    ("kv_cache_dtype", {"kv_cache_dtype": "fp8"}, built_as(resolved={"kv_cache_dtype": "fp8_e5m2"})),
    (
        "kv_cache_dtype",
        {"kv_cache_dtype": "fp8"},
        built_as(kv_cache_dtype="auto", engine={"dtype": "bfloat16"}, resolved={"kv_cache_dtype": "fp8"}),
    ),
    ("engine", {"engine": {"enable_prefix_caching": False}}, built_as(engine={})),
    ("engine", {"engine": {"scheduling_policy": "priority"}}, built_as(engine={})),
    ("engine", {"engine": {"async_scheduling": True}}, built_as(engine={"async_scheduling": False})),
    ("engine", {"engine": {"num_gpu_blocks_override": 300}}, built_as(engine={})),
    ("scale", {"scale": "production"}, built_as(scale="small")),
    ("eager", {}, NoGraphs),
    ("eager", {"eager": True}, built_as(OnRealGpu, eager=False)),
]


@pytest.mark.parametrize(("axis", "asked", "engine"), MISBUILT)
def test_an_engine_that_was_built_otherwise_is_named(axis, asked, engine):
    assert rules(started(engine, **asked).record) == [axes.rule(axis)]


def test_every_axis_has_such_a_test():
    assert {axis for axis, _, _ in MISBUILT} == set(axes.VERIFIERS)


@pytest.mark.parametrize(
    ("asked", "engine"),
    [
        ({"gpu": "b200", "model": "tiny-mla", "backend": "FLASHINFER_MLA", "block_size": 32}, FakeEngine),
        ({"runner": "v1", "tensor_parallel": 2, "core": "separate", "eager": True}, OnRealGpu),
        ({"length": "autofit:250", "block_size": 64}, FakeEngine),
        ({"length": "reduced", "engine": {"dtype": "half"}}, built_as(engine={})),
        ({"engine": {"async_scheduling": False, "max_num_seqs": 3}}, FakeEngine),
        ({"kv_cache_dtype": "fp8"}, FakeEngine),
        ({"kv_cache_dtype": "fp8"}, built_as(resolved={"kv_cache_dtype": "fp8_ds_mla"})),
        ({"speculation": "ngram"}, built_as(resolved=NGRAM)),
        ({"engine": {"spec_method": "[ngram]", "spec_tokens": 3}}, built_as(resolved=NGRAM)),
        ({"engine": {"spec_method": "ngram", "spec_tokens": 3}}, built_as(resolved=NGRAM)),
    ],
)
def test_an_engine_that_was_built_as_asked_raises_nothing(asked, engine):
    record = started(engine, **asked).record
    assert (rules(record), record.coverage.gaps) == ([], [])
    assert {f"axis:{axis}" for axis in asked if axis != "engine"} <= set(record.coverage.examined)


@pytest.mark.parametrize(
    ("asked", "engine", "remedy"),
    [
        (
            {"length": "autofit:256", "engine": {"num_gpu_blocks_override": 500}},
            built_as(length="full"),
            "sizes its own pool",
        ),
        (
            {"speculation": "mtp", "engine": {"speculative_config": {"method": "ngram"}}},
            built_as(resolved=NGRAM),
            "Leave one of them out",
        ),
        (
            {"speculation": "eagle", "engine": {"speculative_config": {"method": "eagle3"}}},
            built_as(resolved=NGRAM),
            "Leave one of them out",
        ),
        ({"runner": "v1", "env": {"VLLM_USE_V2_MODEL_RUNNER": "1"}}, built_as(runner="v2"), "out of env"),
    ],
)
def test_a_case_that_contradicts_itself_is_not_blamed_on_vllm(asked, engine, remedy):
    with pytest.raises(SetupError, match=remedy):
        started(engine, **asked)


def test_env_may_not_quietly_override_the_core():
    record = started(env={"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}).record
    assert record.coverage.gaps == ["axis:core"]


@pytest.mark.parametrize(
    ("config", "gaps"),
    [('{"quantization_config": {"kv_cache_scheme": {"num_bits": 8}}}', []), ("{}", ["axis:kv_cache_dtype"])],
)
def test_a_trained_models_cache_is_quantised_only_if_its_config_asks(tmp_path, config, gaps):
    (tmp_path / "config.json").write_text(config)
    record = started(built_as(kv_cache_dtype="fp8"), model=str(tmp_path)).record
    assert (rules(record), record.coverage.gaps) == ([], gaps)


def test_a_case_is_split_into_what_is_built_and_what_is_asked():
    first, second = Case(block_size=32), Case(block_size=32, checks=("ledger",), waive=("feature:lora",))
    assert (first.spec, first.id) == (second.spec, "h100-tiny-gqa-auto-bs32-full")
    assert first.ask != second.ask
