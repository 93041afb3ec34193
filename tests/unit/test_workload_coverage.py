"""Which workloads a case owes, and what it takes for them to pass."""

import dataclasses

import pytest
from fakes import examined, rules, started

from pytest_kvguard import Request, Workload
from pytest_kvguard.checks import general_runs
from pytest_kvguard.domain.ask import Ask
from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.domain.result import Result
from pytest_kvguard.engine.fake import FakeEngine
from pytest_kvguard.engine.fake.scheduler import Scheduler
from pytest_kvguard.workloads.general import GENERAL

OF_TWO_REQUESTS = {"chunked-prefill", "several-chunks", "draining-batch", "preemption"}
UNASKED = {"speculation", "window-edges"}  # by a case with no drafter and no window
NO_CACHING = {"engine": {"enable_prefix_caching": False}}


def of_workloads(subjects):
    return {subject.removeprefix("workload:") for subject in subjects if subject.startswith("workload:")}


def ledger(fake=FakeEngine, **table):
    return examined(fake, **{"checks": ("ledger",), "length": "reduced:300", **table})


def broken_rules(record):
    return {(each.workload, each.rule) for each in record.findings if each.check == "workload"}


def that_sets(**attributes):
    """An engine that sets these, whatever was asked."""

    class Engine(FakeEngine):
        def __init__(self, case):
            super().__init__(case)
            vars(self).update(attributes)

    return Engine


class NeverHits(Scheduler):
    def find_hit(self, tokens):
        return []


class HitsOneBlockAtMost(Scheduler):
    def find_hit(self, tokens):
        return super().find_hit(tokens)[:1]


class HitsOnlyOnce(Scheduler):
    def find_hit(self, tokens):
        has_hit = any(share.admitted and share.computed for step in self.steps for share in step.scheduled)
        return [] if has_hit or self._running else super().find_hit(tokens)


class IgnoresResets(Scheduler):
    def reset_prefix_cache(self):
        pass


class IgnoresParents(Scheduler):
    def block_hash(self, prefix):
        return len(prefix), *prefix[-self.sizes.block_size :]


@pytest.mark.parametrize("length", ["full", "reduced", "autofit", "autofit:256"])
def test_each_length_runs_every_workload_that_needs_no_drafter(length):
    record = ledger(length=length)
    assert (rules(record), record.coverage.gaps) == ([], [])
    assert of_workloads(record.coverage.examined) == set(GENERAL) - UNASKED
    assert of_workloads(record.coverage.inapplicable) == UNASKED


@pytest.mark.parametrize(
    ("attributes", "table", "broken"),
    [
        ({"prefix_caching": False}, {}, ("prefix-hits", "cached-prefix-hits")),
        ({"chunked_prefill": False}, {}, ("chunked-prefill", "request-finishes")),
        ({"drafter": None}, {"speculation": "ngram"}, ("speculation", "event-happened")),
        ({"prefix_caching": True}, NO_CACHING, ("prefix-hits", "no-hit-with-caching-off")),
        ({"scheduler_class": NeverHits}, {}, ("prefix-hits", "cached-prefix-hits")),
        ({"scheduler_class": NeverHits}, {"workloads": ("eviction",)}, ("eviction", "cached-prefix-hits")),
        ({"scheduler_class": HitsOneBlockAtMost}, {}, ("prefix-hits", "cached-prefix-hits")),
        ({"scheduler_class": HitsOnlyOnce}, {}, ("prefix-hits", "cached-prefix-hits")),
        ({"scheduler_class": IgnoresResets}, {}, ("prefix-hits", "no-hit-after-reset")),
        ({"scheduler_class": IgnoresParents}, {}, ("shared-blocks", "no-hit-on-other-prefix")),
    ],
)
def test_an_engine_that_does_other_than_was_asked_is_caught(attributes, table, broken):
    assert broken in broken_rules(ledger(that_sets(**attributes), **table))
    assert rules(ledger(**table)) == []


@pytest.mark.parametrize(
    ("table", "ruled_out"),
    [
        (NO_CACHING, {"eviction"}),
        ({"engine": {"max_num_seqs": 1}}, OF_TWO_REQUESTS),
        (
            {"engine": {"enable_chunked_prefill": False, "max_num_batched_tokens": 300}},
            {"chunked-prefill", "several-chunks"},
        ),
        ({"block_size": 128, "length": "reduced:137"}, {"shared-blocks"}),
        ({"length": "autofit:256", "engine": {"long_prefill_token_threshold": 7}}, set()),
        ({"length": "autofit:256", "engine": {"long_prefill_token_threshold": 16}}, set()),
        ({"engine": {"max_num_seqs": 2}}, set()),
        ({"engine": {"max_num_batched_tokens": 8192}}, {"chunked-prefill", "several-chunks"}),
    ],
)
def test_only_what_was_asked_rules_a_workload_out(table, ruled_out):
    record = ledger(**table)
    assert (rules(record), record.coverage.gaps) == ([], [])
    assert of_workloads(record.coverage.inapplicable) == UNASKED | ruled_out


class StepsHoldAnyPrompt(FakeEngine):
    def start(self):
        resolved = super().start()
        self.ranks[0][-1].max_num_batched_tokens = 8192
        return resolved


class SeatsOne(FakeEngine):
    def start(self):
        resolved = super().start()
        self.ranks[0][-1].max_num_seqs = 1
        return resolved


@pytest.mark.parametrize(
    ("engine", "table", "gaps"),
    [
        (StepsHoldAnyPrompt, {}, {"chunked-prefill", "several-chunks"}),
        (SeatsOne, {}, OF_TWO_REQUESTS),
        (FakeEngine, {"length": "full", "block_size": 1024}, {"shared-blocks"}),
        (FakeEngine, {"length": "reduced:64", "engine": {"num_gpu_blocks_override": 5}}, {"several-chunks"}),
        (FakeEngine, {"workloads": ("one-token-prompts", "speculation")}, {"speculation"}),
        (FakeEngine, {"workloads": ("one-token-prompts", "eviction"), **NO_CACHING}, {"eviction"}),
        (
            FakeEngine,
            {"workloads": ("one-token-prompts", "full-length"), "token_budget": 99},
            {"full-length"},
        ),
        (FakeEngine, {"token_budget": 1}, set(GENERAL) - UNASKED),
    ],
)
def test_any_other_workload_that_cannot_run_is_a_gap(engine, table, gaps):
    record = ledger(engine, **table)
    assert (broken_rules(record), of_workloads(record.coverage.gaps)) == (set(), gaps)


def test_blocks_that_vllm_makes_larger_unasked_rule_nothing_out():
    class PicksLargeBlocks(FakeEngine):
        def __init__(self, case):
            super().__init__(case.replace(block_size=256))

    assert ledger(block_size=256).coverage.gaps == []
    assert "shared-blocks" in of_workloads(ledger(PicksLargeBlocks).coverage.gaps)


@pytest.mark.parametrize(("budget", "waived"), [(300, {"full-length"}), (None, set())])
def test_a_default_workload_over_the_budget_is_waived(budget, waived):
    record = ledger(backend="TRITON_ATTN", token_budget=budget, length="reduced:400")
    assert (of_workloads(record.coverage.waived), record.coverage.gaps) == (waived, [])


def test_a_workload_takes_a_smaller_form_to_stay_within_the_budget():
    record = ledger(token_budget=300, block_size=128)
    assert {"prefix-hits", "preemption"} <= of_workloads(record.coverage.examined)


@pytest.mark.parametrize(
    ("feature", "gaps"),
    [
        ("prefix_caching", {"prefix-hits", "shared-blocks", "eviction"}),
        ("chunked_prefill", {"chunked-prefill", "several-chunks"}),
    ],
)
def test_a_feature_that_a_trained_model_goes_without_is_a_gap(feature, gaps):
    examination = started(that_sets(**{feature: False}), length="reduced:300").examination
    examination.model = dataclasses.replace(examination.model, is_trusted=False)
    vars(examination).pop("sizes", None)
    result = Result()
    general_runs.workloads(examination, Ask(), result)
    assert of_workloads(name for name, skip in result.skipped.items() if skip.state == "gap") == gaps


@pytest.mark.parametrize(("value", "is_blamed"), [("0", True), ("1", False)])
def test_batch_invariance_may_cost_a_backend_its_prefix_cache(value, is_blamed):
    env = {"VLLM_BATCH_INVARIANT": value}
    record = ledger(that_sets(prefix_caching=False), length="reduced:300", env=env)
    assert bool(record.findings) == is_blamed
    assert ("prefix-hits" in of_workloads(record.coverage.gaps)) != is_blamed


class NeverFills(Scheduler):
    def run(self, workload):
        super().run(dataclasses.replace(workload, pool_blocks=None))


@pytest.mark.parametrize(("engine", "is_blamed"), [({}, True), ({"watermark": 0.1}, False)])
def test_a_missed_event_blames_vllm_only_if_the_sizing_was_certain(engine, is_blamed):
    record = ledger(that_sets(scheduler_class=NeverFills), workloads=("preemption",), engine=engine)
    assert (rules(record) == ["event-happened"]) is is_blamed
    assert ("workload:preemption" in record.coverage.gaps) is not is_blamed


@pytest.mark.parametrize(("reset_before", "broken"), [((), []), ((1,), ["cached-prefix-hits"])])
def test_a_workload_of_ones_own_can_demand_a_hit_and_reset_the_cache(reset_before, broken):
    prompt = list(range(3, 40))
    requests = [Request(name="a", prompt=prompt), Request(name="b", prompt=prompt, wave=1, min_hit=32)]
    run = started().examination.run(Workload("mine", requests, reset_before=reset_before))
    assert [finding.rule for finding in run.findings] == broken


@pytest.mark.parametrize(
    ("is_expected", "evictions", "severity"), [(True, 1, "warning"), (True, 0, "error"), (False, 1, "error")]
)
def test_an_eviction_excuses_only_a_hit_that_expected_none(is_expected, evictions, severity):
    class Evicts(FakeEngine):
        def run(self, workload, mode):
            trace = super().run(workload, mode)
            trace.ending.evictions_for_room = evictions
            return trace

    prompt = list(range(3, 40))
    requests = [Request(name="a", prompt=prompt), Request(name="b", prompt=prompt, wave=1, min_hit=32)]
    workload = Workload("mine", requests, reset_before=[1], expects_no_eviction=is_expected)
    assert [finding.severity for finding in started(Evicts).examination.run(workload).findings] == [severity]


@pytest.mark.parametrize(
    ("min_hit", "fields", "message"),
    [
        (37, {}, "min_hit below its 37"),
        (0, {"pool_blocks": 2}, "pool_blocks of 3"),
        (0, {"reset_before": [1]}, "no wave 1"),
    ],
)
def test_a_demand_that_no_engine_could_meet_is_not_blamed_on_vllm(min_hit, fields, message):
    workload = Workload("mine", [Request(name="a", prompt=list(range(3, 40)), min_hit=min_hit)], **fields)
    with pytest.raises(SetupError, match=message):
        started().examination.run(workload)


@pytest.mark.parametrize(
    ("length", "gaps"),
    [("full", set()), *((short, {"large-step", "many-requests"}) for short in ("reduced:521", "autofit"))],
)
def test_productions_sizes_are_owed_whatever_the_length(length, gaps):
    record = ledger(scale="production", length=length)
    assert (rules(record), of_workloads(record.coverage.gaps)) == ([], gaps)


@pytest.mark.parametrize(
    ("engine", "name"),
    [
        ({"kv_sharing_fast_prefill": True}, "scored-prompt"),
        ({"enable_lora": True, "lora_target_modules": ["lm_head"]}, "scored-prompt"),
        ({"prefix_match_unit": 16}, "hits-inside-blocks"),
        ({"prefix_match_unit": 8, "enable_prefix_caching": False}, "hits-inside-blocks"),
    ],
)
def test_an_argument_that_leaves_a_workload_nothing_to_show_rules_it_out(engine, name):
    assert name in of_workloads(ledger(block_size=16, engine=engine).coverage.inapplicable)
