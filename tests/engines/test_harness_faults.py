"""Nothing here may hang, go green, or leave a process behind (conftest.py checks that)."""

import json
from pathlib import Path

import psutil
import saboteur
from filelock import FileLock
from machines import Card

QUICK = (
    'backend = "FLASH_ATTN"\nlength = "autofit:128"\nworkloads = "one-token-prompts"\n'
    'checks = ["geometry", "ledger", "logprobs"]\n'
)
# Notes how the engine's process stands as it is about to import vLLM, and stops it there.
SPY = """
import json, os, pathlib, sys

class Spy:
    def find_spec(self, name, *_):
        if name == "vllm" and "KVGUARD_PROBE" in os.environ:
            seen = {
                "gpus": os.environ["CUDA_VISIBLE_DEVICES"],
                "sync check": os.environ.get("VLLM_GPU_SYNC_CHECK"),
                "virtual": "pytest_kvguard.virtual_gpu.device" in sys.modules,
            }
            pathlib.Path("seen.json").write_text(json.dumps(seen))
            os._exit(42)

sys.meta_path.insert(0, Spy())
"""


def test_a_crash_or_hang_at_any_stage_fails_its_case_and_the_run_goes_on(kvguard, pytester, in_engines):
    in_engines("saboteur")
    seeds = [*range(1, len(saboteur.STAGES) + 1), *range(saboteur.STOPPED, saboteur.SUPPLIED_KERNEL + 1)]
    pytester.makefile(
        ".toml",
        suite="".join(f"[[matrix]]\n{QUICK}timeout = 12\nengine = {{ seed = {seed} }}\n" for seed in seeds),
    )
    ran = kvguard("--kvguard-suite=suite.toml", "-n2")
    *crashed, stopped, hung, raised, missing, supplied = ran.cases.values()
    assert all(case["outcome"] == "failed" and "ended by SIGSEGV" in case["reason"] for case in crashed)
    # Each keeps the snapshots of a healthy engine, as far as it came.
    healthy = [stage["stage"] for stage in supplied["stages"]]
    reached = [[stage["stage"] for stage in case["stages"]] for case in crashed]
    assert all(stages == healthy[: len(stages)] for stages in reached)
    assert reached == sorted(reached, key=len)
    assert (reached[0], reached[-1]) == ([], healthy)
    assert "kv-initialised" in reached[saboteur.STAGES.index("compile_or_warm_up_model")]
    assert crashed[-1]["tests"] == {
        "test_geometry": "passed",
        "test_ledger": "failed",
        "test_logprobs": "failed",
    }
    for case in (stopped, hung):
        assert "no progress for 12 s" in case["reason"]
        assert "in sabotage" in case["reason"]  # the stack dump
    assert "after stage kv-initialised: RuntimeError: a bug in warm-up" in raised["reason"]
    assert (missing["outcome"], supplied["outcome"]) == ("error", "passed")
    assert "acme::missing" in missing["reason"]
    assert "KVGUARD_KERNELS" in missing["reason"]


def test_only_vllms_own_faults_are_failed_whatever_tmpdir_is_called(
    kvguard, pytester, monkeypatch, in_engines
):
    in_engines("saboteur")
    temporary = pytester.mkdir("my tmp \u00e9%20?#")
    monkeypatch.setenv("TMPDIR", str(temporary))
    named, broken = 'backend = "FLASH_ATTN"\n', "backend FLASH_ATTN does not import"
    expected = {
        f"{named}core = 'separate'": ("passed", ""),
        f"{named}block_size = 8": ("unsupported", "block_size not supported"),
        f"engine.seed = {saboteur.KILLED}": ("error", "SIGKILL, from outside"),
        f"engine.seed = {saboteur.DISK_FULL}": ("error", "Make room"),
        f"engine.seed = {saboteur.SWALLOWS_KERNEL}": ("error", "no reference for the op acme::missing"),
        f"{named}engine.seed = {saboteur.BROKEN_BACKEND}": ("failed", broken),
        f"{named}refused = true\nblock_size = 32\nengine.seed = {saboteur.BROKEN_BACKEND}": (
            "failed",
            broken,
        ),
        f"engine.seed = {saboteur.BROKEN_BACKEND}": ("failed", f"{broken}, so vLLM chose another"),
        f"engine.seed = {saboteur.BROKEN_LAST_CHOICE}": ("passed", ""),
        f"{named}engine.seed = {saboteur.NO_LIBRARY}": ("error", "acme_kernels cannot be imported"),
        "engine.max_logprobs = 1": ("error", "rejects this case's settings (engine.max_logprobs)"),
        "engine.skip_tokenizer_init = false": ("error", "(engine.skip_tokenizer_init)"),
        "core = 'separate'\nengine.num_gpu_blocks_override = 4": (
            "error",
            "(engine.num_gpu_blocks_override)",
        ),
        f"block_size = {saboteur.PLANNER_BREAKS}\nengine.seed = 9": ("failed", "No available memory"),
        "engine.quantization = 'fp8'": ("error", "The virtual GPU has no reference for"),
    }
    shared = 'length = "reduced:200"\nworkloads = "one-token-prompts"\nchecks = "ledger"\ntimeout = 60\n'
    pytester.makefile(".toml", suite="".join(f"[[matrix]]\n{shared}{table}\n" for table in expected))
    ran = kvguard("--kvguard-suite=suite.toml")
    wrong = {
        table: (case["outcome"], case["reason"])
        for (table, (outcome, words)), case in zip(expected.items(), ran.cases.values(), strict=True)
        if case["outcome"] != outcome or words not in (case["reason"] or "")
    }
    assert not wrong, json.dumps(wrong, indent=1)
    assert [*temporary.glob("tmp*"), *temporary.glob("kvguard-*")] == []


def test_a_report_folder_lost_in_mid_run_turns_it_red(faked, pytester):
    pytester.makepyfile(
        """
        import os, pathlib, shutil, pytest

        @pytest.mark.kvguard(block_size=16, narrow=True)
        def test_may_spoil_the_folder(kv_engine):
            assert kv_engine.generate([[5]])
            if os.path.exists("spoil"):
                shutil.rmtree("report")
                pathlib.Path("report").touch()
        """
    )
    assert faked().status == 0
    Path("spoil").touch()
    ran = faked()
    assert ran.status == 1
    assert "Cannot write" in ran.text
    assert "Traceback" not in ran.text


def test_a_real_gpu_gets_a_leased_fresh_process_and_no_virtual_device(
    kvguard, pytester, machine, monkeypatch
):
    """The GPU exists only in NVML's answer."""
    card = Card()
    machine.has(Card(used=70), card)
    machine.has_toolkit()
    pytester.makepyfile(sitecustomize=SPY)
    monkeypatch.setenv("VLLM_GPU_SYNC_CHECK", "error")
    others = set(psutil.Process().children())
    ran = kvguard("--kvguard-gpu=h100", "--kvguard-device=real")
    (case,) = ran.cases.values()
    assert (ran.status, case["virtual"], case["device"], case["stages"]) == (1, False, "NVIDIA H100", [])
    assert "While starting: The engine was ended with status 42" in case["reason"]  # by the spy
    assert json.loads(Path("seen.json").read_text()) == {"gpus": "1", "sync check": None, "virtual": False}
    environment = ran.report["environment"]
    assert (environment["driver"], environment["nvcc"]) == ("580.95.05", "13.0")
    assert environment["flashinfer-cubin"] == environment["flashinfer-python"]
    with FileLock(machine.folder / f"locks/kvguard-GPU-{card.identity}.lock", timeout=0):
        assert set(psutil.Process().children()) <= others
