"""What each shipped suite should cost on real GPUs, as the table in docs/ci.md.

python benchmarks/cost.py

Every time below is a guess, in seconds; none was measured. A real run's report.json has each case's `seconds`
and `timings`, to correct them with. Models and FlashInfer's precompiled kernels are taken to be on the disk.
"""

import contextlib
import io
import tempfile
from dataclasses import dataclass

import pytest

from pytest_kvguard.matrix import suite
from pytest_kvguard.matrix.case import Case
from pytest_kvguard.models import families, tiny


@dataclass(frozen=True)
class Model:
    length: int
    load: float  # the weights, the memory profile and autotuning
    compile: float  # torch.compile; with cold caches each case pays it, as each has its own config
    capture: float  # graphs, and reading the compile cache
    full_step: float  # STEP_TOKENS tokens, outside any graph, with the ledger waiting for the device
    decode_step: float
    workloads: float  # all but full-length, with their reference


TINY = Model(tiny.LENGTH, load=5, compile=15, capture=10, full_step=0.02, decode_step=0.005, workloads=10)
SMALL = {"load": 10, "compile": 30, "capture": 15, "full_step": 0.05, "decode_step": 0.007, "workloads": 20}
TRAINED = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": Model(8_192, **SMALL),
    "Qwen/Qwen3-0.6B": Model(40_960, **SMALL),
    "deepseek-ai/DeepSeek-V2-Lite-Chat": Model(
        163_840, load=75, compile=45, capture=25, full_step=0.1, decode_step=0.01, workloads=30
    ),
}

PROCESS = 25  # importing vLLM and initialising CUDA, which on a real GPU each engine does anew
LARGE_POOL = 15
THROUGHPUT = 10

# Kernels that are built at their first use, and that cold caches therefore cost once for each suite.
SHARED_JIT = 30  # the runner's Triton kernels
BACKEND_JIT = 20  # Triton, DeepGEMM or CuTe, averaged over all backends
FLEX_JIT = 45  # torch.compile of flex_attention; each case has its own shapes

STEP_TOKENS, BATCH = 512, 64  # kvguard's defaults for a trained model
FITTED_BATCH = 1.5  # GSM8K prompts that a fitted pool holds at once
TOKENS_A_SHOT, ANSWER_TOKENS = 175, 150
GSM8K_SETUP = 30
STEP_DOUBLES_AT = 50_000  # tokens of context


def full_length_seconds(case: Case, model: Model) -> float:
    length = model.length if case.length_kind == "full" else case.named_length or 1024
    step = model.full_step * (1 + length / 2 / STEP_DOUBLES_AT)
    passes = 4  # with the ledger and without, and a cold prefill to compare each with
    return passes * length / STEP_TOKENS * step


def gsm8k_seconds(case: Case, model: Model) -> float:
    prefill_steps = (case.gsm8k.shots + 1) * TOKENS_A_SHOT / STEP_TOKENS
    decode_steps = ANSWER_TOKENS / (FITTED_BATCH if case.is_fitted else BATCH)
    question = prefill_steps * model.full_step + decode_steps * model.decode_step
    return GSM8K_SETUP + case.gsm8k.questions * question


def case_seconds(case: Case, cold: bool) -> float:
    model = TINY if case.model in families.TINY else TRAINED[case.model]
    seconds = PROCESS + model.load
    if not case.eager:
        seconds += model.capture
    if cold and not case.eager:
        seconds += model.compile
    if cold and case.backend == "FLEX_ATTENTION":
        seconds += FLEX_JIT
    if "kv_cache_memory_bytes" in case.engine:
        seconds += LARGE_POOL
    if {"ledger", "logprobs"} & set(case.checks):
        seconds += model.workloads + full_length_seconds(case, model)
    if "gsm8k" in case.checks:
        seconds += gsm8k_seconds(case, model)
    if "throughput" in case.checks:
        seconds += THROUGHPUT
    if "fuzz" in case.checks:
        seconds += case.fuzz.seconds
    return seconds * case.tensor_parallel


def suite_seconds(cases: list[Case], cold: bool) -> float:
    seconds = sum(case_seconds(case, cold) for case in cases)
    if cold:
        kernels = {(case.gpu, case.backend, case.kv_cache_dtype) for case in cases}
        seconds += SHARED_JIT + BACKEND_JIT * len(kernels)
    return seconds


def collect(name: str) -> list[Case]:
    """Through pytest, because a suite's test files name cases of their own."""
    cases: dict[str, Case] = {}

    class Collector:
        def pytest_collection_finish(self, session: pytest.Session) -> None:
            for item in session.items:
                case = item.callspec.params["kv_case"]
                cases.setdefault(case.id, case)

    arguments = ["-p", "no:cacheprovider", "--collect-only", "-qq", f"--kvguard-suite={name}"]
    with (
        tempfile.TemporaryDirectory() as empty,
        contextlib.chdir(empty),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        status = pytest.main(arguments, plugins=[Collector()])
    if status:
        raise SystemExit(output.getvalue())
    return list(cases.values())


def duration(seconds: float) -> str:
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"


def table() -> str:
    lines = [
        "| Suite | Cases | Real GPU only | With GSM8K | Estimate, cold caches | Estimate, warm |",
        "|---|---|---|---|---|---|",
    ]
    for name in sorted(suite.shipped().keys() - {"conformance"}):  # it builds no engines of this kind
        cases = collect(name)
        real_only = sum(case.needs_real_gpu for case in cases)
        gsm8k = sum("gsm8k" in case.checks for case in cases)
        cold, warm = duration(suite_seconds(cases, cold=True)), duration(suite_seconds(cases, cold=False))
        lines.append(f"| `{name}` | {len(cases)} | {real_only} | {gsm8k} | {cold} | {warm} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(table())
