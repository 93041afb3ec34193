"""The workloads that features call for: green on a healthy engine, and red on one that forgets something."""

import dataclasses

import pytest
from fakes import examined, rules

from pytest_kvguard import Adapter, Request, Workload
from pytest_kvguard.checks import events, standing_bugs
from pytest_kvguard.domain import verdict
from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.domain.findings import Finding
from pytest_kvguard.domain.schedule import Sizes
from pytest_kvguard.engine.fake import FakeEngine
from pytest_kvguard.engine.fake.scheduler import Scheduler
from pytest_kvguard.workloads import demands, general

LORA, OFFLOADING = {"enable_lora": True}, {"kv_offloading_size": 1}
GRAMMARS = {"structured_outputs_config": {"backend": "xgrammar"}}


def with_scheduler(**methods):
    return type("Broken", (FakeEngine,), {"scheduler_class": type("Broken", (Scheduler,), methods)})


@pytest.mark.parametrize(
    ("engine", "feature", "workload"),
    [
        (LORA, "lora", "adapter-reload"),
        (OFFLOADING, "offloading", "failed-load"),
        ({"enable_sleep_mode": True}, "sleep", "sleep"),
        ({"enable_prompt_embeds": True}, "embeddings", "embeddings"),
        ({"weight_transfer_config": {}}, "weight-reload", "weight-reload"),
        (GRAMMARS, "structured-output", "structured-output"),
    ],
)
def test_a_feature_brings_its_workloads_and_is_then_examined(engine, feature, workload):
    record = examined(engine=engine)
    assert (rules(record), record.coverage.gaps) == ([], [])
    assert {f"feature:{feature}", f"workload:{workload}"} <= set(record.coverage.examined)


def test_default_stands_for_the_workloads_that_would_run_anyway():
    default, named = (examined(**asked).coverage for asked in ({}, {"workloads": ("default", "cache-salts")}))
    assert set(named.examined) - set(default.examined) == {"workload:cache-salts"}
    assert (named.gaps, named.inapplicable) == ([], default.inapplicable)


@pytest.mark.parametrize(("named", "kept"), [((), set()), (("stops",), {"stops"})])
def test_shapes_leaves_out_only_the_workloads_in_which_blocks_change_hands(named, kept):
    engine = {"enable_lora": True}
    default, shapes = (
        examined(engine=engine, **asked).coverage for asked in ({}, {"workloads": ("shapes", *named)})
    )
    left_out = {f"workload:{name}" for name in {"aborts", "stops", "eviction", "preemption"} - kept}
    assert set(default.examined) ^ set(shapes.examined) == left_out
    assert shapes.gaps == []


def test_a_named_workload_whose_feature_is_off_is_a_gap():
    coverage = examined(workloads=("default", "adapters")).coverage
    assert coverage.gaps == ["workload:adapters"]
    assert "enable_lora" in coverage.reasons["workload:adapters"]


@pytest.mark.parametrize(
    ("engine", "workload", "methods", "expected"),
    [
        ({}, "cache-salts", {"extra_keys": lambda _, request: ()}, "no-hit-across-salts"),
        ({}, "cache-salts", {"extra_keys": lambda _, request: (request.name,)}, "cached-prefix-hits"),
        (LORA, "adapters", {"extra_keys": lambda _, request: ()}, "no-hit-across-weights"),
        ({"enable_sleep_mode": True}, "sleep", {"reset_prefix_cache": lambda _: None}, "no-hit-after-reset"),
        ({}, "weight-reload", {"reset_prefix_cache": lambda _: None}, "no-hit-across-weights"),
        (OFFLOADING, "store-and-load", {"extra_keys": lambda _, request: ()}, "no-hit-across-salts"),
        (OFFLOADING, "store-and-load", {"find_stored": lambda _, hashes: 0}, "stored-prefix-loads"),
        (
            OFFLOADING,
            "store-and-load",
            {"reset_prefix_cache": lambda self: self._cached.clear()},
            "no-hit-after-reset",
        ),
    ],
)
def test_each_rule_of_hits_fires(engine, workload, methods, expected):
    asked = {"engine": engine, "workloads": (workload,)}
    assert expected in rules(examined(with_scheduler(**methods), **asked))
    assert rules(examined(**asked)) == []


def test_only_a_hit_on_a_reloaded_adapter_is_the_known_failure():
    by_name = with_scheduler(extra_keys=lambda _, request: (request.adapter and request.adapter.name,))
    for engine, outcome in ((by_name, "known-failure"), (with_scheduler(extra_keys=lambda *_: ()), "failed")):
        findings = examined(engine, engine=LORA).findings
        assert findings
        assert verdict.of_findings(findings, standing_bugs.in_this_release()).outcome == outcome


@pytest.mark.parametrize(
    ("asked", "expected"), [("fail", "failed-load-follows-policy"), ("recompute", "request-finishes")]
)
def test_a_failed_load_must_follow_the_policy(asked, expected):
    def contrary(self, sizes):
        Scheduler.__init__(self, dataclasses.replace(sizes, recomputes_failed_loads=asked == "fail"))

    connector = {"kv_connector": "OffloadingConnector", "kv_load_failure_policy": asked}
    case = {"engine": {"kv_transfer_config": connector}, "workloads": ("failed-load",)}
    assert rules(examined(with_scheduler(__init__=contrary), **case)) == [expected]
    assert rules(examined(**case)) == []


@pytest.mark.parametrize(
    ("astray", "ending", "outcome"),
    [
        ("failing", {"finished": False}, "known-failure"),
        ("bystander", {"finished": False}, "failed"),
        ("failing", {"failed": True}, "failed"),
    ],
)
def test_a_missed_rewind_excuses_only_the_stall_of_its_own_request(astray, ending, outcome):
    class Stalls(FakeEngine):
        def run(self, workload, mode):
            trace = super().run(workload, mode)
            vars(next(done for done in trace.completions if done.name == "failing")).update(ending)
            missed = {"rule": "inputs-match-request", "facts": ("after-failed-load",), "request": astray}
            self.ledger_findings.append(Finding(check="ledger", message="It has not gone back.", **missed))
            return trace

    connector = {"kv_connector": "OffloadingConnector", "kv_load_failure_policy": "recompute"}
    record = examined(Stalls, engine={"kv_transfer_config": connector}, workloads=("failed-load",))
    assert sorted(rules(record)) == ["inputs-match-request", "request-finishes"]
    assert verdict.of_findings(record.findings, standing_bugs.in_this_release()).outcome == outcome


@pytest.mark.parametrize(("is_kept", "dues"), [(True, [32, 32]), (False, [])])
def test_an_answers_state_is_due_only_from_a_vllm_that_keeps_it(is_kept, dues):
    states = {"state_groups": 1, "state_block_size": 16, "keeps_answer_states": is_kept}
    requests = general.build("retention", Sizes(16, 16, 200, 64, 8, 128, 512, **states), 0).requests
    assert [each.min_hit for each in requests if each.follows] == dues


@pytest.mark.parametrize(
    ("step", "threshold", "state_block", "dues"),
    [(96, 0, 0, [64, 32]), (96, 0, 16, [192, 96]), (40, 7, 16, [64, 32]), (64, 50, 16, [384, 192])],
)
def test_an_interval_is_due_wherever_a_step_is_sure_to_end_at_one(step, threshold, state_block, dues):
    states = {"state_groups": int(state_block > 0), "state_block_size": state_block}
    sizes = Sizes(
        16,
        16,
        600,
        200,
        8,
        step,
        512,
        retention_interval=32,
        long_prefill_token_threshold=threshold,
        **states,
    )
    requests = general.build("retention", sizes, 0).requests
    assert [each.min_hit for each in requests if each.name.startswith("from-")] == dues


def test_a_second_load_fails_that_has_only_a_first_block():
    sizes = Sizes(16, 16, 200, 64, 8, 128, 512, features=frozenset({"offloading"}))
    requests = general.build("failed-load", sizes, 0).requests
    assert [len(each.prompt) // 16 for each in requests if each.fails_to_load] == [3, 1]


def test_a_prompt_that_went_on_from_inside_a_block_is_due_its_own_hit():
    sizes = Sizes(32, 32, 400, 200, 8, 128, 512, match_unit=16)
    requests = general.build("tails-inside-blocks", sizes, 0).requests
    assert [each.min_hit for each in requests if each.name.startswith("longer-again")] == [0, 96, 112]


def test_a_load_fails_beside_a_decode_where_there_is_room():
    def names(length):
        sizes = Sizes(16, 16, length, 64, 8, 128, 512, features=frozenset({"offloading"}))
        return [each.name for each in general.build("failed-load", sizes, 0).requests if each.wave == 3]

    assert names(200) == ["bystander", "failing"]
    assert names(64) == ["failing"]


@pytest.mark.parametrize("speculation", ["none", "ngram", "eagle3"])
def test_an_output_must_follow_its_grammar(speculation):
    def forgets_grammar(self, request):
        Scheduler._add(self, dataclasses.replace(request, grammar=None))

    case = {"engine": GRAMMARS, "speculation": speculation, "workloads": ("structured-output",)}
    assert rules(examined(with_scheduler(_add=forgets_grammar), **case)) == ["output-follows-grammar"]
    assert rules(examined(**case)) == []


@pytest.mark.parametrize(
    ("spoilt", "expected"), [("constrained", []), ("after-constrained", ["matches-reference"])]
)
def test_logprobs_are_compared_after_a_grammar_and_not_under_it(spoilt, expected):
    class Distorting(FakeEngine):
        def run(self, workload, mode):
            trace = super().run(workload, mode)
            (done,) = (each for each in trace.completions if each.name == spoilt)
            done.logprobs = [{token: 0.0} for token in done.tokens]
            return trace

    assert rules(examined(Distorting, engine=GRAMMARS, workloads=("structured-output",))) == expected


def test_a_tokenizer_of_the_users_own_is_given_no_grammar():
    coverage = examined(engine={**GRAMMARS, "tokenizer": "mine"}).coverage
    assert "feature:structured-output" not in [*coverage.examined, *coverage.gaps]


def test_a_stream_past_its_length_must_give_nothing():
    class Overrunning(FakeEngine):
        def run(self, workload, mode):
            trace = super().run(workload, mode)
            next(each for each in trace.completions if each.name == "too-long").tokens.append(5)
            return trace

    case = {"workloads": ("stream-past-length",), "checks": ("ledger",)}
    assert rules(examined(Overrunning, **case)) == ["request-finishes"]
    assert rules(examined(**case)) == []


def test_nothing_goes_on_from_an_input_that_is_refused():
    sizes = Sizes(16, 16, 64, 64, 8, 128, 512)
    stream = general.build("stream-past-length", sizes, 0)
    demands.require_possible(stream, sizes)
    more = Request(name="more", prompt=[5], continues="too-long", wave=3)
    with pytest.raises(SetupError, match="past max_model_len"):
        demands.require_possible(Workload("mine", [*stream.requests, more]), sizes)


def test_blocks_must_come_back():
    class Leaking(FakeEngine):
        def run(self, workload, mode):
            trace = super().run(workload, mode)
            trace.ending.pool_fault = "2 blocks are still held"
            return trace

    assert set(rules(examined(Leaking))) == {"blocks-return-to-pool"}


@pytest.mark.parametrize(
    ("second", "upkeep", "words"),
    [
        ({"adapter": Adapter("a")}, {}, "needs enable_lora"),
        ({"embedded": True}, {}, "needs enable_prompt_embeds"),
        ({"min_load": 16}, {}, "needs a connector"),
        ({"n": 0}, {}, "n of 1 or more"),
        ({"continues": "nobody"}, {}, "no request of an earlier wave"),
        ({"continues": "first", "salt": "other"}, {}, "adapter and salt"),
        ({"continues": "first", "n": 2}, {}, "takes no n"),
        ({"continues": "first"}, {"reset_before": [1]}, "keeps its blocks"),
        ({}, {"sleep_before": {1: 1}}, "needs enable_sleep_mode"),
    ],
)
def test_a_mistaken_workload_is_refused(second, upkeep, words):
    requests = [Request(name="first", prompt=[5]), Request(name="second", prompt=[5], wave=1, **second)]
    with pytest.raises(SetupError, match=words):
        demands.require_valid(
            Workload("mine", requests, **upkeep), Sizes(16, 16, 64, 8, 8, 32, 512), events.EVENTS
        )


@pytest.mark.parametrize(("wrong", "outcome"), [("after", "known-failure"), ("fresh", "failed")])
def test_a_stale_hit_excuses_only_the_logprobs_of_the_request_that_had_it(wrong, outcome):
    class Stale(with_scheduler(extra_keys=lambda _, request: (request.adapter.name,))):
        def run(self, workload, mode):
            trace = super().run(workload, mode)
            for done in trace.completions:
                done.cached_tokens = 16 * (done.name == "after")
                if done.name == wrong:
                    done.logprobs = [{token: -9.0} for token in done.tokens]
            return trace

    findings = examined(Stale, engine=LORA, workloads=("adapter-reload",)).findings
    assert "matches-reference" in {finding.rule for finding in findings}
    assert verdict.of_findings(findings, standing_bugs.in_this_release()).outcome == outcome


@pytest.mark.parametrize(("is_seen", "outcome"), [(True, "known-failure"), (False, "failed")])
def test_drafts_at_a_first_token_excuse_a_logprob_only_where_the_ledger_saw_their_harm(is_seen, outcome):
    class Padded(FakeEngine):
        def run(self, workload, mode):
            trace = super().run(workload, mode)
            shares = trace.steps[0].scheduled
            shares[0] = dataclasses.replace(shares[0], drafts=2)
            done = next(each for each in trace.completions if each.name == shares[0].request)
            done.logprobs = [{token: -9.0} for token in done.tokens]
            if is_seen:
                facts = ("wrong-position", "drafts-at-first-token")
                self.ledger_findings.append(
                    Finding(check="ledger", rule="state-holds-chain", message="Too many.", facts=facts)
                )
            return trace

    findings = examined(Padded, workloads=("eviction",)).findings
    assert "matches-reference" in {finding.rule for finding in findings}
    assert verdict.of_findings(findings, standing_bugs.in_this_release()).outcome == outcome


def test_an_output_must_be_of_the_allowed_tokens():
    def forgets_them(self, request):
        Scheduler._add(self, dataclasses.replace(request, allowed_token_ids=None))

    assert rules(examined(with_scheduler(_add=forgets_them), workloads=("stops",))) == ["output-is-allowed"]
    assert rules(examined(workloads=("stops",))) == []
