"""The events that a case with graphs must reach: a step that is replayed, and one that is padded."""

from pytest_kvguard.checks import features, sizing
from pytest_kvguard.checks.examination import Examination
from pytest_kvguard.domain import subjects
from pytest_kvguard.domain.findings import Finding
from pytest_kvguard.domain.result import Result
from pytest_kvguard.workloads import general
from pytest_kvguard.workloads.batches import padded_requests
from pytest_kvguard.workloads.builder import MisfitError


def are_captured(examination: Examination) -> bool:
    device = examination.built.device
    return bool(device.virtual or device.capability) and examination.built.snapshot.graphs


def account(examination: Examination, result: Result) -> None:
    """A check calls it once it has served all that it is going to."""
    activity = examination.activity
    if not are_captured(examination) or not activity.steps:
        return
    result.saw(subjects.feature(features.GRAPHS))
    result.metrics |= {
        "graph_replays": activity.graph_replays,
        "replayed_steps": activity.replayed_steps,
        "padded_steps": activity.padded_steps,
    }
    if not activity.graph_replays:
        message = "This case is meant to run CUDA graphs, but no step of any workload replayed one."
        result.findings.append(Finding(check="workload", rule="graph-replayed", message=message))
        return
    padding = subjects.feature(features.GRAPH_PADDING)
    if activity.has_only_pieces and _owes_whole_graphs(examination):
        result.gap(padding, "vLLM captured no whole graph, so no attention kernel was replayed")
    elif activity.padded_steps:
        result.saw(padding, activity.padded_steps)
    elif not activity.replayed_steps:
        result.gap(padding, "whole graphs were captured, but steps replayed only pieces")
    elif reason := _why_no_batch_pads(examination):
        result.inapplicable(padding, reason)
    else:
        result.gap(padding, "no step was padded to its graph's size; leave gaps between the capture sizes")


def _owes_whole_graphs(examination: Examination) -> bool:
    """A drafter, a connector and much else may rightly leave vLLM with pieces, so only plain cases do."""
    spec = examination.spec
    mode = spec.compilation.get("cudagraph_mode", "FULL")
    is_plain = set(spec.engine) <= {"attention_config", "compilation_config"} and not spec.speculative_config
    has_chunks = examination.model.has_chunks  # whose builder allows no whole graph
    return is_plain and not has_chunks and examination.model.is_small and "FULL" in str(mode).upper()


def _why_no_batch_pads(examination: Examination) -> str | None:
    """Only what the case asks for is an excuse."""
    spec, sizes = examination.spec, examination.sizes
    if 0 < (spec.engine.get("max_num_seqs") or 0) < padded_requests(sizes):
        return "max_num_seqs leaves no batch between two capture sizes"
    try:
        general.build(general.FOR_GRAPHS, sizes, examination.settings.seed, is_frugal=True)
    except MisfitError as misfit:
        if sizing.is_ruled_out(general.FOR_GRAPHS, misfit, spec, examination.model, sizes):
            return f"no batch to pad fits: {misfit}"
    return None
