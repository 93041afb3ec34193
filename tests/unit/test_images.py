"""How prompts hold images, which cases are sent them, and the workload that does."""

import dataclasses
import json

import pytest
from configs import LLAMA
from deployments import deployed, fates, spec_of
from fakes import started
from hypothesis import given
from hypothesis import strategies as st
from ledgers import broken, step

from pytest_kvguard import Request, Workload
from pytest_kvguard.checks import events, features
from pytest_kvguard.checks.examination import Calibration
from pytest_kvguard.checks.logprobs import calibration, comparison, power, references
from pytest_kvguard.domain import images
from pytest_kvguard.domain.dependencies import Dependencies
from pytest_kvguard.domain.errors import SetupError
from pytest_kvguard.domain.result import LogprobErrors, Result
from pytest_kvguard.domain.schedule import Sizes
from pytest_kvguard.engine.fake.scheduler import LOGPROB
from pytest_kvguard.inside.ledger.ledger import Ledger
from pytest_kvguard.matrix.case import Case
from pytest_kvguard.workloads import demands, general
from pytest_kvguard.workloads.builder import MisfitError

LAYOUT = images.ImageLayout(width=8, height=4, sent=(500,), expanded=(501, *[500] * 20, 502), token=500)
SIZES = Sizes(16, 16, 512, 64, 8, 128, 500, image=LAYOUT)
TEXTS = st.lists(st.integers(0, 499), max_size=4)


@given(TEXTS, st.lists(st.tuples(st.integers(0, images.SEEDS - 1), TEXTS), max_size=3))
def test_a_prompt_gives_back_its_images_and_its_text(head, parts):
    def joined(image):
        return head + [token for number, text in parts for token in (*image(number), *text)]

    prompt = joined(LAYOUT.tokens)
    assert LAYOUT.seeds(prompt) == [number for number, _ in parts]
    assert LAYOUT.as_sent(prompt) == joined(lambda _: LAYOUT.sent)
    assert LAYOUT.as_run(prompt) == joined(lambda _: LAYOUT.expanded)
    assert LAYOUT.text(prompt) == joined(lambda _: ())
    assert images.are_in(prompt) == bool(parts)


@pytest.mark.parametrize(
    ("fields", "sizes", "message"),
    [
        ({"prompt": LAYOUT.tokens(1)[:-1]}, SIZES, "only a part of an image"),
        ({"prompt": LAYOUT.tokens(1)[1:]}, SIZES, "only a part of an image"),
        ({"prompt": LAYOUT.tokens(1) * 3}, SIZES, "more than 2 images"),
        ({"prompt": LAYOUT.tokens(1), "prompt_logprobs": True}, SIZES, "ends with an image, so"),
        (
            {"prompt": LAYOUT.tokens(1), "embedded": True},
            dataclasses.replace(SIZES, features=frozenset({"embeddings"})),
            "holds an image, so",
        ),
        ({"prompt": [LAYOUT.token]}, SIZES, "a token outside"),
        ({"prompt": LAYOUT.tokens(1)}, dataclasses.replace(SIZES, image=None), "a token outside"),
    ],
)
def test_a_prompt_that_cannot_be_sent_is_refused(fields, sizes, message):
    def require(workload):
        demands.require_valid(workload, sizes, events.EVENTS)
        demands.require_possible(workload, sizes)

    with pytest.raises(SetupError, match=message):
        require(Workload("mine", [Request(name="one", **fields)]))


@given(st.sampled_from([1, 16, 64, 128]), st.integers(0, 99))
def test_the_workload_has_an_image_whose_first_position_ends_a_block(block, number):
    sizes = dataclasses.replace(SIZES, block_size=block, kernel_block_size=block)
    workload = general.build("images", sizes, number)
    demands.require_valid(workload, sizes, events.EVENTS)
    prompts = {request.name: request.prompt for request in workload.requests}
    pairs = enumerate(zip(prompts["at-edge"], prompts["other-at-edge"], strict=True))
    assert next(position for position, (one, other) in pairs if one != other) % block == block - 1


def test_the_workload_needs_a_model_that_takes_images():
    with pytest.raises(MisfitError, match="language_model_only = false"):
        general.build("images", dataclasses.replace(SIZES, image=None), 0)


@pytest.mark.parametrize(
    ("model", "engine", "is_owed"),
    [
        ("tiny-vision", {}, True),
        ("tiny-vision", {"language_model_only": True}, False),
        ("tiny-gqa", {"language_model_only": False}, False),
    ],
)
def test_images_are_owed_where_they_are_sent(model, engine, is_owed):
    assert ("images" in features.workloads(Case(model=model, engine=engine).spec)) == is_owed


@pytest.mark.parametrize(
    ("kind", "engine", "is_sent", "decided"),
    [
        ("llama4", {}, True, {"--language-model-only": "kept"}),
        ("llama4", {"limit_mm_per_prompt": {"image": 8}}, True, {"--limit-mm-per-prompt": "scaled"}),
        ("llama4", {"limit_mm_per_prompt": {"image": 0}}, False, {"--language-model-only": "scaled"}),
        ("llama4", {"language_model_only": True}, False, {"--language-model-only": "kept"}),
        ("llava", {}, False, {"--language-model-only": "scaled"}),
        ("llava", {"limit_mm_per_prompt": {"image": 8}}, False, {"--limit-mm-per-prompt.image": "gap"}),
        (
            "llama4",
            {"limit_mm_per_prompt": {"video": {"count": 1}}},
            True,
            {"--limit-mm-per-prompt.video": "gap"},
        ),
    ],
)
def test_a_line_is_sent_images_or_says_why_not(tmp_path, kind, engine, is_sent, decided):
    config = {"model_type": kind, "architectures": ["Wrapper"], "text_config": LLAMA, "vision_config": {}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    deployment = deployed(str(tmp_path), **engine)
    assert ("images" in features.workloads(spec_of(deployment))) == is_sent
    assert decided.items() <= fates(deployment).items()


@pytest.mark.parametrize(("wrong", "expected"), [(None, []), (0, [("inputs-match-request", "prompt-token")])])
def test_the_text_beside_an_image_is_still_held_to_its_ids(wrong, expected):
    prompt = [7, *LAYOUT.tokens(1)]
    ledger, run = Ledger(), LAYOUT.as_run(prompt)
    ledger.describe({"a": Dependencies(embedded=tuple(prompt))})
    ledger.admit("a", run)
    if wrong is not None:
        run[wrong] += 1
    assert broken(ledger.step(*step(("a", run, 0, list(range(1, 7)))))) == expected


@pytest.mark.parametrize("sees_images", [True, False])
def test_logprobs_that_another_image_does_not_move_are_a_gap(sees_images, monkeypatch):
    def score(_examination, _ask, completions):
        shifts = [sees_images and done.prompt != sent[done.name] for done in completions]
        return [
            [{token: LOGPROB - shift} for token in done.tokens]
            for done, shift in zip(completions, shifts, strict=True)
        ]

    monkeypatch.setattr(references, "score", score)
    monkeypatch.setattr(power, "_measure", lambda *_: None)
    examination = started(model="tiny-vision", block_size=16).examination
    monkeypatch.setattr(examination, "compares_with_cold_prefill", lambda _: False)
    run = examination.run(general.build("images", examination.sizes, 0))
    sent = {done.name: done.prompt for done in run.completions}
    result = Result(logprobs=LogprobErrors(reference="transformers", tolerance=0.1))
    power.require(examination, Case().ask, [run], result)
    assert (run.findings, "check:logprobs" in result.skipped) == ([], not sees_images)


@pytest.mark.parametrize(
    ("noise", "error", "wrong", "is_gap"),
    [
        (0, 0, [], False),
        (0, 0.5, ["scored"], False),
        (0.2, 0.5, [], False),
        (0.2, 0.7, ["scored"], False),
        (0.7, 0.7, [], True),
    ],
)
def test_positions_inside_an_image_have_a_tolerance_of_their_own(noise, error, wrong, is_gap, monkeypatch):
    def reference(completions, dtype="float32", _rounding=None):
        def shift(done):
            is_other_image = done.tokens != sent[done.name][1:]
            return (error + noise * (dtype != "float32") + 2 * is_other_image) * images.are_in(done.tokens)

        def asked(done):
            return [{token: LOGPROB - shift(done) for token in step} for step in done.logprobs]

        return [asked(done) for done in completions]

    examination = started(model="tiny-vision", block_size=16).examination
    monkeypatch.setattr(examination.engine, "reference", reference)
    monkeypatch.setattr(examination, "compares_with_cold_prefill", lambda _: False)
    monkeypatch.setattr(calibration, "measure", lambda *_: Calibration(0.04, 1))
    run, result = examination.run(general.build("images", examination.sizes, 0)), Result()
    sent = {done.name: done.prompt for done in run.completions}
    comparison.compare(examination, Case().ask, run, result)
    assert [finding.request for finding in result.findings] == wrong
    assert ("check:logprobs" in result.skipped) == is_gap
    assert result.logprobs.tolerance == pytest.approx(0.12)
