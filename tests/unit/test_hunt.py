"""The fuzzer's search, and `kvguard hunt` on fake engines."""

import contextlib
import itertools
import json
import random
from types import SimpleNamespace

import pytest
from fakes import Unseen, WrongLogprobs
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_kvguard.checks import events
from pytest_kvguard.domain.ask import RunSettings
from pytest_kvguard.domain.dependencies import RELOADED_ADAPTER
from pytest_kvguard.domain.errors import RefusedError, SetupError
from pytest_kvguard.domain.findings import Finding
from pytest_kvguard.domain.schedule import Request, Sizes, Workload
from pytest_kvguard.engine.fake import FakeEngine
from pytest_kvguard.fuzz import causes, configurations, finds, known, scenarios, variations
from pytest_kvguard.fuzz.corpus import Corpus
from pytest_kvguard.fuzz.search import Search
from pytest_kvguard.fuzz.shrink import shrink, shrink_settings
from pytest_kvguard.matrix import suite
from pytest_kvguard.matrix.case import Case
from pytest_kvguard.matrix.suite import MatrixTable
from pytest_kvguard.tools import cli, engines
from pytest_kvguard.tools.bench import Bench, known_bugs
from pytest_kvguard.tools.hunt import Hunt
from pytest_kvguard.workloads import demands

SIZES = Sizes(16, 16, 256, 20, 8, 64, 512)
FEATURES = st.frozensets(st.sampled_from(["lora", "embeddings", "sleep", "connector"]))


@settings(max_examples=40)
@given(st.integers(0, 1 << 20), FEATURES)
def test_a_schedule_stays_valid_however_it_is_varied(seed, features):
    sizes = Sizes(16, 16, 256, 20, 8, 64, 512, features=features)
    workload = scenarios.schedule(sizes, str(seed))
    for turn in range(6):
        workload = variations.varied(workload, sizes, f"{seed}.{turn}")
        demands.require_valid(workload, sizes, events.EVENTS)
        demands.require_possible(workload, sizes)


@given(st.integers(0, 1 << 20))
def test_every_drawn_engine_is_one_that_a_suite_could_name(seed):
    rng = random.Random(seed)
    drawn = configurations.varied(configurations.draw(rng), rng)
    assert MatrixTable(**drawn).named_axes()["model"] == [Case(**drawn).spec.model]


def test_the_search_varies_most_the_schedule_whose_sign_is_rarest():
    search = Search(SIZES, seed=1)
    common, rare = (scenarios.schedule(SIZES, name) for name in "ab")
    for _ in range(500):
        search.learn(common, ["every step"])
    search.learn(rare, ["a new line"])
    later = [search.schedule(number) for number in range(40)]

    def near(kept):
        return sum(
            any(request in kept.requests for request in each.requests if request.prompt) for each in later
        )

    assert near(rare) > 15 > 3 > near(common)


def test_prompts_shrink_to_the_block_that_matters():
    workload = Workload("w", [Request(name="long", prompt=list(range(3, 203)), salt="s", n=2)])
    (smallest,) = shrink(workload, lambda tried: len(tried.requests[0].prompt) > 32).requests
    assert (len(smallest.prompt), smallest.salt, smallest.n) == (33, None, 1)


def test_settings_shrink_to_those_that_matter():
    drawn = {"model": "tiny-gqa", "speculation": "ngram", "eager": False, "engine": {"a": 1, "b": 2, "c": 3}}
    smallest = shrink_settings(drawn, lambda tried: "b" in tried["engine"] and not tried["eager"])
    assert smallest == {"model": "tiny-gqa", "speculation": "none", "eager": False, "engine": {"b": 2}}


def test_crashes_that_differ_only_in_numbers_and_names_have_one_cause():
    def cause(message):
        return causes.of(Finding(check="engine", rule="no-crash", message=message), [], "auto")

    assert cause("KeyError: 'r1-ab' in block 7\nhere") == cause("KeyError: 'r22' in block 130\nthere")
    assert cause("KeyError: 'r1'") != cause("IndexError: 'r1'")


def is_known_on(drawn, finding):
    (cause,) = Bench(None, RunSettings()).causes_of([finding], drawn)
    return cause.is_known


def test_a_known_bug_excuses_a_whole_rule_only_for_the_logprobs_of_two_models():
    assert known_bugs()
    assert all(bug.facts or bug.message for bug in known_bugs())
    specs = [Case(**configurations.draw(random.Random(seed))).spec for seed in range(2000)]
    whole = {
        (spec.model, bug.rule)
        for spec in specs
        for bug in known.on_engine(spec)
        if not (bug.facts or bug.message)
    }
    assert whole == {("tiny-soft-cap", "matches-reference"), ("tiny-lightning", "matches-reference")}


@pytest.mark.parametrize(
    ("connector", "is_known"), [("ExampleConnector", True), ("OffloadingConnector", False)]
)
def test_a_bug_of_one_connector_is_new_in_another(connector, is_known):
    engine = {"kv_transfer_config": {"kv_connector": connector}}
    drawn = {"model": "tiny-gqa", "backend": "auto", "engine": engine}
    finding = Finding(check="ledger", rule="load-holds-chain", facts=("other-adapter",), message="")
    assert is_known_on(drawn, finding) == is_known


@pytest.mark.parametrize(("policy", "is_known"), [("recompute", True), ("fail", False)])
def test_a_stall_after_a_failed_load_is_known_only_where_it_is_computed_again(policy, is_known):
    engine = {"kv_transfer_config": {"kv_connector": "OffloadingConnector", "kv_load_failure_policy": policy}}
    drawn = {"model": "tiny-gqa", "backend": "auto", "engine": engine}
    facts = ("never-scheduled", "load-failed")
    finding = Finding(check="workload", rule="request-finishes", facts=facts, message="")
    assert is_known_on(drawn, finding) == is_known


@pytest.mark.parametrize(
    ("model", "is_known"), [("tiny-mamba2", True), ("tiny-sparse-mla", True), ("tiny-mla", False)]
)
def test_a_write_under_a_store_is_known_only_where_vllm_zeroes_blocks(model, is_known):
    engine = {"kv_transfer_config": {"kv_connector": "OffloadingConnector"}}
    finding = Finding(check="engine", rule="copy-waits-for-source", message="in handle_preemptions")
    drawn = {"model": model, "backend": "auto", "engine": engine}
    assert is_known_on(drawn, finding) == is_known


@pytest.mark.parametrize(
    ("engine", "found"),
    [
        (
            {"prefix_match_unit": 16},
            {"rule": "request-finishes", "facts": ("never-scheduled", "with-states")},
        ),
        (
            {"enable_lora": True, "enable_sleep_mode": True},
            {"rule": "no-crash", "message": "param = params_dict[name]"},
        ),
        (
            {"kv_transfer_config": {"kv_connector": "OffloadingConnector"}},
            {"rule": "load-holds-chain", "facts": ("unknown-bytes",)},
        ),
    ],
)
def test_a_bug_that_takes_some_settings_is_new_without_any_one_of_them(engine, found):
    def is_known(engine):
        drawn = {"model": "tiny-mamba2", "backend": "auto", "length": "autofit:640", "engine": engine}
        finding = Finding(**{"check": "workload", "message": ""} | found)
        return is_known_on(drawn, finding)

    assert is_known(engine)
    assert not any(is_known(engine | {name: {}}) for name in engine)


@pytest.mark.parametrize("link", ["/52071", "/flash_attn.py#L1038"], ids=["pipeline-stages", "changed-model"])
def test_a_bug_of_an_engine_that_no_hunt_draws_excuses_nothing_there(link):
    assert [
        bug
        for table in suite.load("nightly").tables
        for bug in table.known_failure
        if bug.link.endswith(link)
    ]
    assert not [bug for bug in known_bugs() if bug.link.endswith(link)]


class Telling(FakeEngine):
    """Each length of a workload's first prompt runs a line of its own."""

    lines = ()

    def run(self, workload, mode):
        self.lines = [f"line {len(workload.requests[0].prompt) % 8}"]
        return super().run(workload, mode)

    def take_new_lines(self):
        return self.lines


def breaking(facts):
    class Breaks(Telling):
        def run(self, workload, mode):
            has_long_prompt = any(len(request.prompt) > 40 for request in workload.requests)
            if has_long_prompt and self.spec.engine.get("scheduling_policy") == "priority":
                finding = Finding(check="ledger", rule="cache-hit-holds-chain", facts=facts, message="Wrong.")
                self.ledger_findings.append(finding)
            return super().run(workload, mode)

    return Breaks


def hunted(folder, engine, monkeypatch):
    monkeypatch.setattr("pytest_kvguard.tools.hunt._LONGEST_ENGINE_SECONDS", 0.05)
    ticks = itertools.count(step=0.004)  # so that a slow machine tries as much as a fast one
    monkeypatch.setattr("pytest_kvguard.tools.hunt.time", SimpleNamespace(monotonic=lambda: next(ticks)))
    # The fake engine neither drafts nor fails a load, which a hunt would report.
    monkeypatch.setattr(configurations, "_FEATURES", [configurations._caching, configurations._adapters])
    hunt = Hunt(folder, lambda case, _settings: engine(case), RunSettings(seed=1), ["tiny-gqa"])
    hunt.run(1.5)
    return hunt


def test_a_corpus_lasts_and_gains_only_what_is_new(tmp_path, monkeypatch):
    hunt = hunted(tmp_path, Telling, monkeypatch)
    first = Corpus(tmp_path)
    assert (hunt.found, first.signs) == ({}, {f"line {number}" for number in range(8)})
    entry = first.entries[0]
    assert entry.requests in [list(each.requests) for each in first.schedules_for(entry.case)]
    hunted(tmp_path, Telling, monkeypatch)
    assert Corpus(tmp_path).entries == first.entries


@pytest.mark.parametrize(("facts", "is_known"), [(("never-seen",), False), ((RELOADED_ADAPTER,), True)])
def test_finds_of_one_cause_are_saved_once_and_shrunk(tmp_path, monkeypatch, facts, is_known):
    hunt = hunted(tmp_path, breaking(facts), monkeypatch)
    ((cause, count),) = hunt.found.items()
    assert (cause.is_known, count > 1) == (is_known, True)
    (path,) = (tmp_path / "finds").iterdir()
    find = finds.load(path)
    assert (len(find.requests), find.case["engine"]) == (1, {"scheduling_policy": "priority"})
    assert 40 < len(find.requests[0].prompt) <= 56
    assert str(path) in hunt.summary()


def test_engines_that_are_of_no_use_are_counted_with_their_reason(tmp_path, monkeypatch):
    class Refuses(FakeEngine):
        def start(self):
            raise RefusedError("block_size not supported")

    hunt = hunted(tmp_path, Refuses, monkeypatch)
    assert (hunt.schedules, list(hunt.given_up)) == (0, ["block_size not supported"])


def test_a_schedule_that_the_ledger_missed_does_not_count(tmp_path, monkeypatch):
    hunt = hunted(tmp_path, Unseen, monkeypatch)
    assert hunt.schedules == 0
    assert hunt.given_up
    assert all("the ledger saw _ of _ steps" in reason for reason in hunt.given_up)


def test_wrong_logprobs_are_found_with_no_new_sign(tmp_path, monkeypatch):
    hunt = hunted(tmp_path, WrongLogprobs, monkeypatch)
    assert any("matches-reference" in cause.name for cause in hunt.found)


def test_a_folder_that_cannot_be_written_ends_the_hunt(tmp_path, monkeypatch):
    (tmp_path / "corpus").touch()
    with pytest.raises(SetupError, match="Cannot write"):
        hunted(tmp_path, Telling, monkeypatch)


def test_a_damaged_entry_is_named_and_kept(tmp_path):
    (tmp_path / "corpus").mkdir()
    (tmp_path / "corpus/torn.json").write_text(json.dumps({"schema": 2}))
    with pytest.raises(SetupError, match=r"torn\.json: its format is schema 2"):
        Corpus(tmp_path)
    assert (tmp_path / "corpus/torn.json").exists()


def test_a_model_with_real_weights_is_refused(tmp_path, capsys):
    assert cli.main(["hunt", str(tmp_path), "--model", "Qwen/Qwen3-0.6B"]) == 2
    assert "Try twin:NAME" in capsys.readouterr().err


@pytest.mark.parametrize(("is_known", "status"), [(True, 2), (False, 1)])
def test_a_hunt_that_judged_no_schedule_is_red_whatever_it_found(tmp_path, monkeypatch, is_known, status):
    monkeypatch.setattr(engines, "maker", lambda _device: contextlib.nullcontext())
    monkeypatch.setattr(Hunt, "run", lambda hunt, _: hunt.found.update([causes.Cause("at start", is_known)]))
    assert cli.main(["hunt", str(tmp_path)]) == status


@pytest.mark.parametrize("can_score", [True, False])
def test_prompts_are_scored_only_where_the_engine_can(can_score):
    sizes = Sizes(16, 16, 256, 20, 8, 64, 512, features=frozenset({"sleep"}), can_score_prompts=can_score)
    requests = [each for seed in range(20) for each in scenarios.schedule(sizes, str(seed)).requests]
    assert any(request.prompt_logprobs for request in requests) == can_score


@pytest.mark.parametrize(("speculation", "is_known"), [("ngram", True), ("none", False)])
def test_a_wrong_state_of_lightning_attention_is_known_only_with_drafts(speculation, is_known):
    drawn = {"model": "tiny-lightning", "backend": "auto", "speculation": speculation}
    finding = Finding(check="ledger", rule="state-holds-chain", facts=("state", "wrong-position"), message="")
    assert is_known_on(drawn, finding) == is_known
