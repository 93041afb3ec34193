"""Through pytester, without starting an engine."""

import os

import pytest

from pytest_kvguard.session import session

MARKED = """
import pytest

@pytest.mark.kvguard(model="tiny-mla", gpu="b200", backend="FLASHINFER_MLA", block_size=[32, 64])
def test_first(kv_case): pass

def test_plain(): pass

@pytest.mark.kvguard(model="tiny-mla", gpu="b200", backend="FLASHINFER_MLA", block_size=[64, 32])
def test_second(kv_case): pass
"""
CASE = "b200-tiny-mla-FLASHINFER_MLA-bs{}-full"


def collected(ran):
    return [line for line in ran.result.outlines if "::" in line]


def test_an_unrelated_run_loads_almost_nothing(pytester):
    pytester.makepyfile(
        """
        import sys

        def test_imports():
            assert not {"torch", "vllm", "numpy", "pydantic"} & sys.modules.keys()
            assert len([name for name in sys.modules if name.startswith("pytest_kvguard")]) == 4
        """
    )
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(passed=1)
    assert "kvguard checked" not in result.stdout.str()


def test_named_with_no_tests_it_runs_smoke_and_with_other_tests_it_says_so(faked, pytester):
    assert len(collected(faked("--collect-only", "-q", report=None))) >= 16 * 3
    pytester.makepyfile("def test_other(): pass")
    ran = faked(report=None)
    assert ran.status == 0
    assert "kvguard checked nothing" in ran.text
    assert "--kvguard-suite" in ran.text


@pytest.mark.parametrize("autoload", ["", "1"])
def test_axes_collect_only_kvguards_tests_and_import_no_torch(kvguard, pytester, monkeypatch, autoload):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", autoload)
    pytester.makepyfile(test_other="raise RuntimeError('collected')")
    pytester.makeconftest("import sys\ndef pytest_unconfigure(): assert 'torch' not in sys.modules")
    ran = kvguard(
        "--collect-only", "-q", "--kvguard-backend", "flash_attn", "--kvguard-block-size", "16, auto,"
    )
    assert ran.status == 0
    assert collected(ran) == [
        f"kvguard/test_matrix.py::test_{check}[h100-tiny-gqa-FLASH_ATTN-bs{size}-full]"
        for size in (16, "auto")
        for check in ("geometry", "ledger", "logprobs")
    ]


def test_a_cases_tests_run_side_by_side_and_options_narrow_a_marker(faked, pytester):
    path = pytester.makepyfile(test_mine=MARKED)
    names = [line.partition("::")[2] for line in collected(faked("--collect-only", "-q"))]
    assert names == [
        "test_plain",
        *(f"test_{test}[{CASE.format(size)}]" for size in (32, 64) for test in ("first", "second")),
    ]
    assert len(collected(faked("--collect-only", "-q", path, "--kvguard-block-size=64"))) == 3
    assert len(collected(faked("--collect-only", "-q", f"--kvguard-case={CASE.format(32)}"))) == 3


def test_shards_split_cases_and_not_tests(faked):
    shards = [
        collected(faked("--collect-only", "-q", "--kvguard-suite=smoke", f"--kvguard-shard={part}/2"))
        for part in (1, 2)
    ]
    first, second = ({line.partition("[")[2] for line in shard} for shard in shards)
    assert len(first) - len(second) in (0, 1)
    assert len(first | second) >= 16
    assert not first & second


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--kvguard-suite=smok"], "Unknown suite 'smok'. Use b200"),
        (["--kvguard-suite=broken.toml"], "broken.toml is not valid TOML"),
        (["--kvguard-backend=FLASH_ATN"], "has no backend 'FLASH_ATN'. Use auto, or one such as FLASH_ATTN"),
        (["--kvguard-backend=FLASH_ATN", "-n2"], "has no backend 'FLASH_ATN'"),
        (["--kvguard-model=tiny-gpa"], "Unknown model 'tiny-gpa'"),
        (["--kvguard-gpu=a100"], "unknown GPU 'a100'"),
        (["--kvguard-block-size=0"], "not a block size"),
        (["--kvguard-gpu=h100", "--kvguard-device=real"], "offers no GPU"),
        (["--kvguard-gpu=local"], "name a GPU to simulate"),
        (["--kvguard-gpu=h100", "--kvguard-fault=gremlins"], "Unknown fault 'gremlins'"),
        (["--kvguard-gpu=h100", "--kvguard-shard=3/2"], "K from 1 to N"),
        (["--kvguard-gpu=h100", "--kvguard-case=h100"], "There is no case 'h100'"),
        (["--kvguard-gpu=h100", "--kvguard-report=broken.toml/x"], "Cannot write"),
        (["--kvguard-suite=gsm8k", "--kvguard-gsm8k-data=nowhere"], "nowhere does not exist"),
        (["--kvguard-suite=gsm8k", "--kvguard-model=tiny-gqa"], "Use a trained model"),
        (["--kvguard-replay=broken.toml"], "broken.toml: Invalid JSON"),
        (
            ["--kvguard-block-size=" + ",".join(map(str, range(1, 5002))), "--kvguard-gpu=h100,b200"],
            "over the limit of 10,000",
        ),
    ],
)
def test_bad_input_gets_one_message_and_no_traceback(faked, pytester, monkeypatch, arguments, message):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    pytester.makefile(".toml", broken="[[matrix")
    ran = faked(*arguments, report=None)
    assert ran.status == pytest.ExitCode.USAGE_ERROR
    assert ran.text.count(message) == 1
    assert "Traceback" not in ran.text


def test_a_missing_compiler_is_named(faked, monkeypatch):
    monkeypatch.setenv("CC", "no-such-cc")
    ran = faked("--kvguard-suite=smoke", "--kvguard-device=virtual")
    assert ran.status == pytest.ExitCode.USAGE_ERROR
    assert "needs a C compiler" in ran.text


def test_a_missing_vllm_is_named(kvguard, pytester, monkeypatch):
    pytester.makepyfile(no_vllm="import sys; sys.modules['vllm'] = None")
    monkeypatch.setenv("PYTHONPATH", os.fspath(pytester.path))
    ran = kvguard("-p", "no_vllm", "--kvguard-suite=smoke")
    assert ran.status == pytest.ExitCode.USAGE_ERROR
    assert "vLLM is not installed" in ran.text


@pytest.mark.parametrize(
    ("marker", "message"),
    [("@pytest.mark.kvguard(blocksize=1)", "unknown key 'blocksize'"), ("", "without a matrix")],
)
def test_a_bad_marker_is_a_collection_error(faked, pytester, marker, message):
    pytester.makepyfile(f"import pytest\n{marker}\ndef test_it(kv_engine): pass")
    ran = faked()
    assert ran.status == pytest.ExitCode.INTERRUPTED
    assert message in ran.text


@pytest.mark.parametrize(
    ("required", "outcome", "workers"),
    [
        ("false", "not-run", "-n0"),
        ("false", "not-run", "-n2"),
        ('"on-real-gpu"', "not-run", "-n0"),
        ("true", "error", "-n0"),
        ("true", "error", "-n2"),
    ],
)
def test_a_run_in_which_no_engine_ran_is_red(faked, pytester, required, outcome, workers):
    pytester.makefile(".toml", suite=f"[[matrix]]\nneeds_real_gpu = true\nrequired = {required}")
    ran = faked("--kvguard-suite=suite.toml", "--kvguard-device=virtual", workers)
    (case,) = ran.cases.values()
    assert (ran.status, case["outcome"]) == (pytest.ExitCode.TESTS_FAILED, outcome)
    assert "needs a real h100" in case["reason"]


KNOWN = """
tests = "test_mine.py"
[[matrix]]
checks = ["geometry", "ledger"]
[[matrix.known_failure]]
check = "{}"
rule = "length-agrees"
vllm = "<0.1"
link = "https://example.invalid/1"
"""


@pytest.mark.parametrize(
    ("check", "closest"),
    [("geometry.", "geometry"), ("test_my_pool", "my_pool"), ("logprobs", ""), ("elsewhere", "")],
)
def test_a_known_failure_must_name_a_check_or_a_test_of_its_case(faked, pytester, check, closest):
    pytester.makefile(".toml", suite=KNOWN.format(check))
    pytester.makepyfile(
        test_mine="""
        import pytest
        def test_My_Pool(kv_case): pass
        @pytest.mark.kvguard(block_size=32)
        def test_elsewhere(kv_case): pass
        """
    )
    ran = faked("--kvguard-suite=suite.toml", "-k", "elsewhere")
    assert ran.status == pytest.ExitCode.USAGE_ERROR
    assert f"has check = {check!r}, but h100-tiny-gqa-auto-bsauto-full has no such check or test" in ran.text
    assert f"The closest are: {closest}" in ran.text


@pytest.mark.parametrize("check", ["Geometry", "ledger", "my_pool"])
def test_a_known_failure_may_name_a_test_that_is_deselected(faked, pytester, check):
    pytester.makefile(".toml", suite=KNOWN.format(check))
    pytester.makepyfile(test_mine="def test_My_Pool(kv_case): pass")
    assert faked("--kvguard-suite=suite.toml", "-k", "geometry").status == 0


@pytest.mark.parametrize("selection", [[], ["-k", "bs16"], ["--kvguard-shard=1/2"]], ids=str)
def test_the_false_alarm_bound_is_shared_among_all_gsm8k_cases(faked, pytester, monkeypatch, selection):
    pytester.makefile(".toml", suite='tests = "test_mine.py"\n[[matrix]]\nchecks = "gsm8k"\nblock_size = 16')
    pytester.makepyfile(
        test_mine="""
        import pytest
        @pytest.mark.kvguard(checks="gsm8k", block_size=[16, 32, 64])
        def test_scored(kv_case): pass
        @pytest.mark.kvguard(block_size=128)
        def test_not_scored(kv_case): pass
        """
    )
    counts, runtime = [], session.Runtime

    def watched_runtime(folder, settings, *rest):
        counts.append(settings.gsm8k_cases)
        return runtime(folder, settings, *rest)

    monkeypatch.setattr(session, "Runtime", watched_runtime)
    monkeypatch.setattr("pytest_kvguard.session.preflight.check", lambda *_: None)  # it would want the data
    faked("--kvguard-suite=suite.toml", "--setup-plan", *selection)
    assert counts == [3]


def test_a_named_suite_with_no_tables_is_not_swapped_for_smoke(faked, pytester):
    arguments = ("--collect-only", "-q", "--kvguard-suite=regressions")
    assert collected(faked(*arguments, pytester.mkdir("empty"))) == collected(faked(*arguments)) != []


@pytest.mark.parametrize("option", ["--kvguard-update-baselines", "--kvguard-pdb", "--kvguard-seed=1"])
def test_any_option_with_no_test_of_kvguards_is_red(faked, pytester, option):
    pytester.makepyfile("def test_other(): pass")
    ran = faked(option, report=None)
    assert (ran.status, "kvguard checked nothing" in ran.text) == (pytest.ExitCode.TESTS_FAILED, True)
