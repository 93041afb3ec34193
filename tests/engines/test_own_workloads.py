"""What a user's own test can ask of a real engine."""

OWN_TEST = """
import os, pytest
from pytest_kvguard import Adapter, Request, Workload
from pytest_kvguard.support.functions import FunctionError

FEATURES = dict(enable_lora=True, max_lora_rank=8, enable_prompt_embeds=True, enable_sleep_mode=True)
case = pytest.mark.kvguard
pytestmark = case(block_size=16, length="reduced:137", core="separate", eager=True, engine=FEATURES)
PROMPT = list(range(10, 45))

def pid(_anything):
    return os.getpid()

def test_functions_run_inside(kv_engine):
    front, core, (worker,) = kv_engine.in_engine(pid), kv_engine.in_scheduler(pid), kv_engine.in_workers(pid)
    assert os.getpid() != front != core == worker
    assert kv_engine.in_scheduler(lambda scheduler: scheduler.max_model_len) == 137
    with pytest.raises(FunctionError, match="ZeroDivisionError"):
        kv_engine.in_workers(lambda worker: 1 / worker.rank)

def test_cached_tokens(kv_engine):
    asked = [
        (dict(), 0),
        (dict(), 32),
        (dict(salt="mine"), 0),
        (dict(adapter=Adapter("mine")), 0),
        (dict(adapter=Adapter("mine")), 32),
        (dict(embedded=True), 0),
        (dict(embedded=True), 32),
        (dict(prompt_logprobs=True), 0),
        (dict(), 0),  # after the sleep
    ]
    requests = [Request(name=str(n), prompt=PROMPT, wave=n, **more) for n, (more, _) in enumerate(asked)]
    run = kv_engine.run(Workload("mine", requests, sleep_before={8: 1}))
    kv_engine.fail_on(run.findings)
    assert [done.cached_tokens for done in run.completions] == [cached for _, cached in asked]
    base, adapted, scored = (run.completions[index] for index in (0, 3, 7))
    assert base.logprobs[0].keys() != adapted.logprobs[0].keys()
    assert len(scored.prompt_logprobs) == len(PROMPT) - 1

def test_samples_streams_and_other_weights(kv_engine):
    sampled = kv_engine.run("samples")
    assert len({tuple(done.tokens) for done in sampled.completions[:3]}) == 3
    reloaded = kv_engine.run("weight-reload")
    before, changed, _, restored = (done.logprobs[0].keys() for done in reloaded.completions)
    assert before == restored != changed
    kv_engine.fail_on(sampled.findings + reloaded.findings + kv_engine.run("streaming-input").findings)
"""


def test_adapters_salts_embeddings_streams_sleep_and_functions_reach_a_separate_core(kvguard, pytester):
    pytester.makepyfile(OWN_TEST)
    ran = kvguard()
    (case,) = ran.cases.values()
    assert (ran.status, case["outcome"]) == (0, "passed"), ran.text
    assert {"feature:lora", "feature:embeddings", "feature:sleep"} <= set(case["coverage"]["examined"])


IMAGE_TEST = """
import pytest
from pytest_kvguard import Request, Workload

@pytest.mark.kvguard(model="tiny-vision", block_size=16, length="reduced:137", core="separate", eager=True)
def test_images(kv_engine):
    prompts = [[*range(10, 28), *kv_engine.image(seed), *range(30, 40)] for seed in (1, 1, 2)]
    requests = [Request(name=str(n), prompt=prompt, wave=n) for n, prompt in enumerate(prompts)]
    run = kv_engine.run(Workload("mine", requests))
    kv_engine.fail_on(run.findings)
    assert [done.cached_tokens for done in run.completions] == [0, 48, 16]
    first, _, other = run.completions
    assert first.logprobs[0] != pytest.approx(other.logprobs[0], abs=0.1)
"""


def test_images_reach_the_model_and_keep_their_blocks_apart(kvguard, pytester):
    pytester.makepyfile(IMAGE_TEST)
    ran = kvguard()
    (case,) = ran.cases.values()
    assert (ran.status, case["outcome"]) == (0, "passed"), ran.text
    assert "feature:images" in case["coverage"]["examined"]


DUMMY_STEP_TEST = """
import pytest
from pytest_kvguard import Request, Workload

def hide_dummy_steps(worker):
    worker.execute_dummy_batch = lambda: None

@pytest.mark.kvguard(block_size=[16, 32], length="reduced:137", eager=True)
def test_dummy_steps(kv_engine, kv_case):
    is_hidden = kv_case.block_size == 32
    if is_hidden:
        kv_engine.in_workers(hide_dummy_steps)
    requests = [Request(name=str(wave), prompt=[5, 6, 7], wave=wave) for wave in range(3)]
    assert kv_engine.run(Workload("mine", requests)).trace.activity.idle_steps == (0 if is_hidden else 2)
"""


def test_a_dummy_step_counts_only_if_the_ledger_saw_its_slots(kvguard, pytester):
    pytester.makepyfile(DUMMY_STEP_TEST)
    ran = kvguard()
    assert ran.status == 0, ran.text
    limits = [" ".join(case["not_covered"]) for case in ran.cases.values()]
    assert ["what a dummy step writes" in each for each in limits] == [False, True]
