"""Real vLLM engines on the virtual GPU."""

import json
import shlex
from xml.etree import ElementTree

import pytest

from pytest_kvguard.support import installation

MLA = [
    "--kvguard-gpu=b200",
    "--kvguard-model=tiny-mla",
    "--kvguard-backend=FLASHINFER_MLA",
    "--kvguard-block-size=32",
]


def rules(case, check):
    return {
        finding["rule"]
        for finding in case["findings"]
        if finding["check"] == check and finding["severity"] == "error"
    }


@pytest.mark.slow
def test_smoke_is_green_and_runs_every_workload(kvguard):
    from pytest_kvguard.workloads.general import GENERAL

    ran = kvguard("--kvguard-suite=smoke", "-n2")
    cases = ran.cases.values()
    assert (ran.status, {case["outcome"] for case in cases}) == (0, {"passed"}), ran.text
    assert len(cases) >= 16
    assert all(case["virtual"] and len(case["tests"]) == 3 and not case["findings"] for case in cases)
    assert {name for case in cases for name, status in case["workloads"].items() if status == "ran"} == set(
        GENERAL
    )
    for case in cases:  # only a very short length rules a workload out
        assert case["coverage"]["waived"] == [], case["id"]
        assert {"feature:graphs", "feature:graph-padding"} <= {*case["coverage"]["examined"]}, case["id"]
        left_out = {name for name, status in case["workloads"].items() if status != "ran"} - {"speculation"}
        if case["axes"]["model"] != "tiny-sliding":
            left_out -= {"window-edges"}
        assert len(left_out) <= (case["axes"]["length"] == "autofit:64"), case["id"]
    assert any(case["resolved"]["kernel_block_size"] < case["resolved"]["block_size"] for case in cases)
    refit = next(case for case in cases if case["axes"]["length"] == "refit")
    assert [
        stage["values"]["max_model_len"] for stage in refit["stages"] if "max_model_len" in stage["values"]
    ] == ["2048", "1536", "1024"]
    for case in cases:  # each engine was built once
        assert (ran.folder / "cases" / case["id"] / "engine.log").read_text().count(
            "Initializing a V1 LLM engine"
        ) == 1


def test_the_block_size_bug_fails_geometry_and_logprobs_each_on_its_own(kvguard, pytester):
    ran = kvguard(
        *MLA, "--kvguard-length=reduced:200", "--kvguard-fault=block-size-mismatch", "--junitxml=junit.xml"
    )
    (case,) = ran.cases.values()
    assert (ran.status, case["outcome"]) == (1, "failed")
    assert (rules(case, "geometry"), rules(case, "logprobs")) == (
        {"block-size-agrees"},
        {"matches-reference"},
    )
    ran.result.stdout.fnmatch_lines(
        [
            "FAILED b200-*[[]virtual]",
            "geometry: block-size-agrees (rank 0, group 0)",
            "  block table   16 *",
            "  KV cache      32 *",
        ]
    )
    assert "block-size-agrees" in ElementTree.tostring(
        ElementTree.parse(pytester.path / "junit.xml").getroot(), "unicode"
    )
    words = shlex.split(case["rerun"])
    rerun = pytester.runpytest_subprocess(*words[words.index("pytest") + 1 :], "--collect-only", "-q")
    assert rerun.stdout.str().count(case["id"]) == 3


def test_a_fault_on_one_rank_is_reported_as_that_ranks(kvguard, pytester):
    pytester.makefile(
        ".toml",
        suite=(
            '[[matrix]]\nbackend = "FLASH_ATTN"\nblock_size = [16, 32]\nlength = "reduced:200"\n'
            'tensor_parallel = 2\nworkloads = "block-boundaries"'
        ),
    )
    untouched, broken = kvguard(
        "--kvguard-suite=suite.toml", "--kvguard-fault=block-size-mismatch@1"
    ).cases.values()
    assert {
        finding["rank"] for finding in broken["findings"] if finding["check"] in ("geometry", "ledger")
    } == {1}
    assert rules(broken, "geometry") == {"block-size-agrees", "ranks-agree"}
    assert (untouched["outcome"], untouched["findings"], untouched["resolved"]["ranks"]) == ("error", [], 2)
    assert "changed nothing" in untouched["reason"]


def test_one_wrong_table_entry_fails_logprobs_on_every_backend(kvguard, pytester):
    """Smoke is the healthy twin: it has each of these backends."""
    pytester.makefile(
        ".toml",
        suite="".join(
            f'[[matrix]]\ngpu = "{gpu}"\nmodel = "{model}"\nbackend = {backends}\n'
            f'kv_cache_dtype = "{dtype}"\n'
            'length = "reduced:200"\nworkloads = "decode-across-boundary"\nchecks = "logprobs"\n'
            for gpu, model, dtype, backends in (
                ("h100", "tiny-gqa", "auto", ["FLASH_ATTN", "FLASHINFER", "FLEX_ATTENTION"]),
                ("h100", "tiny-mla", "auto", ["FLASH_ATTN_MLA", "FLASHMLA"]),
                ("h100", "tiny-sparse-mla", "auto", ["FLASHMLA_SPARSE"]),
                ("b200", "tiny-gqa", "auto", ["FLASHINFER"]),
                ("b200", "tiny-mla", "auto", ["CUTLASS_MLA", "FLASHINFER_MLA"]),
                ("b200", "tiny-sparse-mla", "auto", ["FLASHINFER_MLA_SPARSE"]),
                # Their unquantised junk is NaN, which the next test is about.
                ("h100", "tiny-gqa", "fp8", ["TRITON_ATTN"]),
                ("h100", "tiny-mla", "fp8", ["TRITON_MLA"]),
            )
        ),
    )
    broken = kvguard("--kvguard-suite=suite.toml", "-n2", "--kvguard-fault=wrong-table-entry").cases.values()
    assert len({case["resolved"]["backend"] for case in broken}) == 11
    assert all(rules(case, "logprobs") == {"matches-reference"} for case in broken)


def test_the_ledger_locates_a_read_of_nan_junk(kvguard):
    options = ("--kvguard-gpu=h100", "--kvguard-backend=TRITON_ATTN", "--kvguard-length=reduced:200")
    (case,) = kvguard(
        *options, "--kvguard-model=tiny-gqa", "--kvguard-fault=wrong-table-entry"
    ).cases.values()
    assert case["outcome"] == "failed"
    read = next(finding for finding in case["findings"] if finding["rule"] == "read-holds-chain")
    assert None not in (read["request"], read["block"], read["slot"])


@pytest.mark.slow
def test_the_regressions_are_green_and_the_live_bugs_are_named(kvguard):
    """Each further GPU costs an import of vLLM, so those are left to `nightly`. 55227 needs an older vLLM."""
    ran = kvguard("--kvguard-suite=regressions", "-n2", "-k", "not (sm80 or sm103 or sm120 or 55227)")
    assert ran.status == 0, ran.text
    known = {
        test: case for case in ran.cases.values() if case["outcome"] != "passed" for test in case["tests"]
    }
    evidence = {
        "test_43569_preempted_mid_prefill": "never written",
        "test_43569_preempted_while_decoding": "never written",
        "test_49980_a_prompt_of_two_chunks_is_served": "each chunk of 64 positions",
        "test_42125_a_reloaded_adapter_gets_no_hit_on_its_old_keys": "before its adapter was reloaded",
        "test_49250_a_failed_synchronous_load_is_computed_again": "has not gone back",
        "test_52520_a_lone_request_is_not_preempted_for_ever": "had 0 outputs",
        "test_a_prompt_of_one_token_leaves_no_padding_in_its_state": "holds the state after 4 of its tokens",
        "test_a_block_is_stored_before_it_is_zeroed_for_its_next_owner": "had not waited",
        "test_a_connector_loads_no_keys_of_another_adapter": "ran with another adapter",
        "test_decodes_replay_a_graph_that_was_captured_for_any_batch": "the schedule has another layout",
        "test_images_that_may_not_be_split_get_past_a_shorter_limit_on_chunks": "had 0 outputs",
    }
    assert known.keys() == evidence.keys()
    for test, case in known.items():
        assert case["outcome"] == "known-failure"
        assert any(evidence[test] in finding["message"] for finding in case["findings"])
    # Only where the bug ends the engine, and so the ledger.
    assert {test for case in ran.cases.values() if case["coverage"]["waived"] for test in case["tests"]} == {
        "test_49250_a_failed_synchronous_load_is_computed_again",
        "test_a_block_is_stored_before_it_is_zeroed_for_its_next_owner",
    }
    astray = known["test_49250_a_failed_synchronous_load_is_computed_again"]
    assert any("the rest of a workload" in limit for limit in astray["not_covered"])
    assert all(each.endswith(":ledger") for case in known.values() for each in case["coverage"]["waived"])


def test_the_fuzzer_finds_the_live_bug_and_one_command_replays_it(kvguard, pytester):
    """The third engine of eight, with time to spare, so that a slow machine tries the same schedules."""
    pytester.makefile(
        ".toml",
        suite='[[matrix]]\ngpu = "h100"\nbackend = "FLASH_ATTN"\neager = true\nchecks = "fuzz"\n'
        "fuzz = { engines = 8, seconds = 90 }\n"
        '[matrix.engine]\nscheduling_policy = "priority"\nasync_scheduling = false\n'
        "long_prefill_token_threshold = 32\nmax_num_batched_tokens = 64\n",
    )
    ran = kvguard("--kvguard-suite=suite.toml", "--kvguard-seed=1", "-k", "240cf8")
    (find,) = (ran.folder / "finds").iterdir()
    assert len(json.loads(find.read_text())["requests"]) <= 4
    (replayed,) = kvguard(f"--kvguard-replay={find}", report="again").cases.values()
    assert rules(replayed, "ledger") == {"cache-hit-holds-chain"}
    assert rules(replayed, "logprobs") == {"matches-reference"}


def test_a_pick_that_differs_from_the_reviewed_one_fails(kvguard, pytester):
    pytester.makefile(
        ".toml", suite='[[matrix]]\nlength = ["reduced:200", "reduced:201"]\nchecks = "selection"'
    )
    reviewed = pytester.path / "kvguard-baselines/selection" / installation.version("vllm")
    reviewed.mkdir(parents=True)
    (reviewed / "h100-tiny-gqa-auto-bsauto-reduced200.json").write_text(
        '{"schema": 1, "backend": "TRITON_ATTN", "block_size": 16}'
    )
    changed, unreviewed = kvguard("--kvguard-suite=suite.toml").cases.values()
    assert rules(changed, "selection") == {"pick-as-reviewed"}
    assert unreviewed["outcome"] == "not-run"
    assert "--kvguard-update-baselines" in unreviewed["reason"]
