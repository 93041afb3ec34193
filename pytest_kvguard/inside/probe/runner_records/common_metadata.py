"""`metadata-agrees`. Builders plan from the host's copies and bounds, and kernels read the device's."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from pytest_kvguard.domain.steps import Lapse
from pytest_kvguard.inside.ledger.operations import Ints
from pytest_kvguard.inside.probe.host_copies import host_copy

_RULE = "metadata-agrees"
# With any of these, a builder's rows are not the step's requests, or only the device knows their sizes.
_VARIATIONS = (
    ("parallel_config", "use_ubatching"),
    ("model_config", "is_encoder_decoder"),
    ("cache_config", "kv_sharing_fast_prefill"),
    ("speculative_config", "enable_adaptive_verification"),
)


def is_plain(config: Any) -> bool:
    splits_prefills = getattr(config.parallel_config, "prefill_context_parallel_size", 1) > 1
    return not splits_prefills and not any(
        getattr(getattr(config, part), name, False) for part, name in _VARIATIONS
    )


@dataclass(frozen=True)
class Step:
    """What a builder is given, with the device's values on the host."""

    common: Any
    starts: Ints
    lengths: Ints

    @classmethod
    def of(cls, common: Any) -> "Step":
        rows = common.num_reqs
        return cls(common, host_copy(common.query_start_loc)[: rows + 1], host_copy(common.seq_lens)[:rows])

    @property
    def queries(self) -> Ints:
        return np.diff(self.starts)


def lapses(step: Step, builder: str, max_model_len: int) -> Iterator[Lapse]:
    is_past_length = step.lengths.max(initial=0) > max_model_len  # as a dummy step may be, with no harm
    if not is_past_length and (problem := next(_problems(step), None)):
        yield Lapse(_RULE, f"{builder} is given a step in which {problem}.")


def _problems(step: Step) -> Iterator[str]:
    common, starts, lengths = step.common, step.starts, step.lengths
    if (len(starts) - 1, len(lengths)) != (common.num_reqs, common.num_reqs):
        yield f"num_reqs is {common.num_reqs}, with {len(starts)} starts and {len(lengths)} lengths"
    if starts[0] or (step.queries < 0).any() or starts[-1] > common.num_actual_tokens:
        yield f"query_start_loc is {starts.tolist()}, for {common.num_actual_tokens} tokens"
    on_host = getattr(common, "query_start_loc_cpu", None)
    if on_host is not None and not np.array_equal(copy := host_copy(on_host)[: len(starts)], starts):
        yield f"query_start_loc is {starts.tolist()} on the device, and {copy.tolist()} on the host"
    if (longest := step.queries.max(initial=0)) > common.max_query_len:
        yield f"max_query_len is {common.max_query_len}, and a query has {longest} tokens"
    if (longest := lengths.max(initial=0)) > common.max_seq_len:
        yield f"max_seq_len is {common.max_seq_len}, and a request has {longest} tokens"
    if (lengths < 0).any():
        yield f"seq_lens is {lengths.tolist()}"
    bounds = getattr(common, "seq_lens_cpu_upper_bound", None)
    if bounds is not None and (
        len(bounds) < len(lengths) or (host_copy(bounds)[: len(lengths)] < lengths).any()
    ):
        yield f"seq_lens is {lengths.tolist()}, and its upper bound {host_copy(bounds).tolist()}"
