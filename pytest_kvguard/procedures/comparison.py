"""Sets a run's logprobs beside the reference that suits its model."""

import math

from pytest_kvguard.checks import logprobs
from pytest_kvguard.examiner import Examiner, Run
from pytest_kvguard.findings import Finding
from pytest_kvguard.models import store, tiny
from pytest_kvguard.report.record import LogprobErrors

_LARGEST_FOR_TRANSFORMERS = 1 << 30  # bytes of weights


def compare(examiner: Examiner, run: Run) -> list[Finding]:
    if not run.trace:
        return []
    case, record = examiner.case, examiner.record
    model, dtype = store.folder(case.model), record.resolved["dtype"]
    weights = sum(file.stat().st_size for file in model.glob("*.safetensors"))
    is_small = 0 < weights < _LARGEST_FOR_TRANSFORMERS
    is_cold = case.reference == "cold-prefill" or (case.reference == "auto" and not is_small)
    noise = 0.0
    with examiner.timed("reference"):
        if is_cold:
            run.references = examiner.engine.call("prefill", run.completions)
        else:
            run.references = examiner.runtime.reference(model, run.completions)
            if case.model not in tiny.CONFIGS:
                rounded = examiner.runtime.reference(model, run.completions, dtype)
                noise = logprobs.largest_difference(run.references, rounded)
    name = "cold prefill" if is_cold else "transformers"
    is_quantised = record.resolved["kv_cache_dtype"] not in ("auto", dtype)
    limit = logprobs.tolerance(dtype, noise=noise, cold_prefill=is_cold, quantised_cache=is_quantised)
    deviations = logprobs.deviations(run.completions, run.references)
    record.logprobs = record.logprobs or LogprobErrors(reference=name, tolerance=limit)
    _chart(record.logprobs, limit, deviations)
    return examiner.note(
        logprobs.check(run.workload.name, deviations, limit, examiner.sizes.block_size, name)
    )


def _chart(chart: LogprobErrors, limit: float, deviations: list[logprobs.Deviation]) -> None:
    chart.tolerance = max(chart.tolerance, limit)
    for deviation in deviations:
        before = chart.by_position.get(deviation.position, 0.0)
        worst = math.inf if before is None else max(before, deviation.error)
        chart.by_position[deviation.position] = round(worst, 4) if math.isfinite(worst) else None
