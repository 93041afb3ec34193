"""The logprobs check's tolerance: what it follows from, and whether it leaves the check any power."""

import itertools
import types

import pytest
from fakes import WrongLogprobs, examined, rules
from hypothesis import given
from hypothesis import strategies as st

from pytest_kvguard.checks.logprobs import deviations
from pytest_kvguard.checks.logprobs import deviations as logprobs
from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.domain.schedule import Request, Workload
from pytest_kvguard.engine.fake import FakeEngine, scheduler
from pytest_kvguard.inside import replies

BRIEF = {"checks": ("logprobs",), "workloads": ("block-boundaries",)}


def sensitive(by_each_token):
    """An engine whose references move by that much for each prompt token that is not the one served."""

    class Sensitive(FakeEngine):
        def run(self, workload, mode):
            trace = super().run(workload, mode)
            self.prompts = {done.name: done.prompt for done in trace.completions}
            return trace

        def reference(self, completions, dtype="float32"):
            scored = []
            for done in completions:
                served = self.prompts.get(done.name, done.prompt)
                wrong = sum(ours != theirs for ours, theirs in zip(done.prompt, served, strict=True))
                scored.append([{token: scheduler.LOGPROB - by_each_token * wrong} for token in done.tokens])
            return scored

    return Sensitive


@pytest.mark.parametrize(
    ("by_each_token", "gaps", "is_gross"),
    [(1, [], False), (0.1, [], True), (0.001, ["check:logprobs"], False)],
)
def test_an_unmeasured_tolerance_must_show_that_it_can_fail(by_each_token, gaps, is_gross):
    record = examined(sensitive(by_each_token), reference="cold-prefill", **BRIEF)
    assert record.coverage.gaps == gaps
    assert any("gross faults only" in note for note in record.notes) == is_gross


@pytest.mark.parametrize(("noise", "gaps"), [(0.25, []), (5, ["check:logprobs"])])
def test_noise_may_not_widen_the_tolerance_without_end(tmp_path, noise, gaps):
    class Noisy(sensitive(100)):
        def reference(self, completions, dtype="float32"):
            shift = 0 if dtype == "float32" else noise
            scored = super().reference(completions)
            for top in itertools.chain(*scored):
                top.update({token: value - shift for token, value in top.items()})
            return scored

    (tmp_path / "config.json").write_text("{}")
    record = examined(Noisy, model=str(tmp_path), reference="transformers", **BRIEF)
    assert (record.coverage.gaps, record.logprobs.tolerance) == (gaps, 4 * noise)


@pytest.mark.parametrize(
    ("engine", "cause"),
    [
        ({"logprobs_mode": "raw_logits"}, "logprobs_mode = raw_logits"),
        ({"load_format": "dummy"}, "load_format = dummy"),
        ({"quantization": "fp8"}, "quantization"),
        ({"hf_overrides": {"rope_theta": 5.0}}, "hf_overrides"),
    ],
)
def test_a_difference_that_the_settings_explain_is_not_blamed_on_vllm(engine, cause):
    with pytest.raises(SetupError, match=f"no evidence against vLLM: with {cause}"):
        examined(WrongLogprobs, engine=engine, **BRIEF)
    assert rules(examined(engine=engine, **BRIEF)) == []


def test_any_other_difference_is():
    assert rules(examined(WrongLogprobs, engine={"load_format": "safetensors"}, **BRIEF)) == [
        "matches-reference"
    ]


def calibrated(noise, signal, error=0.0):
    """Its logprobs move by `noise` through rounding, `signal` through a lost write, `error` by a bug."""

    def shifted(scored, shift):
        return [[{token: value - shift for token, value in top.items()} for top in steps] for steps in scored]

    class Calibrated(sensitive(100)):
        def run(self, workload, mode):
            trace = super().run(workload, mode)
            for done in trace.completions:
                (done.logprobs,) = shifted([done.logprobs], signal if mode == "lossy" else error)
            self.served_prompts = getattr(self, "served_prompts", {}) | self.prompts
            return trace

        def reference(self, completions, dtype="float32", rounding=None):
            self.prompts = self.served_prompts
            return shifted(super().reference(completions), 0 if dtype == "float32" else noise)

    return Calibrated


@pytest.mark.parametrize(
    ("noise", "signal", "tolerance", "is_gross"),
    [(0.1, 5, 0.3, False), (0.1, 0.28, 0.25, False), (0.1, 0.2, 0.25, True), (0, 5, 0.1125, False)],
)
def test_a_quantised_cache_takes_its_tolerance_from_its_noise_and_its_signal(
    noise, signal, tolerance, is_gross
):
    record = examined(calibrated(noise, signal), kv_cache_dtype="fp8", **BRIEF)
    assert (record.metrics["noise"], record.metrics["lost_write_signal"]) == (noise, signal)
    assert record.logprobs.tolerance == pytest.approx(tolerance)
    assert any("gross faults only: one lost write" in note for note in record.notes) == is_gross
    assert (rules(record), record.coverage.gaps) == ([], [])


def test_a_quantised_cache_earns_no_flat_allowance():
    record = examined(calibrated(0.1, 5, error=0.4), kv_cache_dtype="fp8", **BRIEF)
    assert rules(record) == ["matches-reference"]


@pytest.mark.parametrize(("error", "gaps"), [(0.05, []), (0.5, ["check:logprobs"])])
def test_a_broken_decode_does_not_pass_for_the_engines_own_noise(error, gaps):
    class ItsOwnReference(calibrated(0, 5, error)):
        def prefill(self, completions):
            return FakeEngine.reference(self, completions)

    record = examined(ItsOwnReference, kv_cache_dtype="fp8", reference="cold-prefill", **BRIEF)
    assert (rules(record), record.coverage.gaps) == ([], gaps)


@given(noise=st.floats(0, 10), signal=st.floats(0, 100))
def test_a_measured_tolerance_always_clears_the_noise_and_no_signal_widens_it_much(noise, signal):
    tolerance = deviations.tolerance_between(noise, signal, "bfloat16")
    assert 2.5 * noise <= tolerance <= max(3 * noise, deviations.tolerance("bfloat16"))


def test_transformers_noise_is_not_the_engines_and_needs_no_ceiling():
    assert logprobs.tolerance("bfloat16", noise=1) == 4


def test_logprobs_are_converted_once_and_only_when_the_run_is_over(monkeypatch):
    converted = []
    monkeypatch.setattr(
        replies, "plain", lambda steps, plain=replies.plain: converted.append(1) or plain(steps)
    )
    request = Request(name="a", prompt=[5], max_tokens=8)
    received = replies.Replies(Workload("mine", [request]), max_model_len=64)
    received.open(request)
    for count in range(1, 9):
        entries = [{7: types.SimpleNamespace(logprob=-1.0)}] * count
        latest = types.SimpleNamespace(
            index=0, token_ids=[7] * count, logprobs=entries, text="", finish_reason=None
        )
        received.take(
            request,
            types.SimpleNamespace(
                outputs=[latest], num_cached_tokens=0, prompt_logprobs=None, kv_transfer_params=None
            ),
        )
    assert converted == []
    assert (received.close()[0].logprobs, converted) == ([{7: -1.0}] * 8, [1])
