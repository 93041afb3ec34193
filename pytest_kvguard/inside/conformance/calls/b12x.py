"""b12x's paged attention."""

from typing import Any

import torch

from pytest_kvguard.inside.conformance.lab import (
    DECODES,
    FP8,
    LENGTHS,
    PREFILLS,
    Lab,
    Outputs,
    close,
    ints,
    starts,
    unwritten,
)

_HEADS, _KV_HEADS, _SIZE, _REQUESTS = 8, 2, 128, len(LENGTHS)


def paged(
    lab: Lab, mode: str, cache_dtype: str = "bfloat16", window_left: int = -1, missing_columns: int = 0
) -> Outputs:
    library = lab.call("vllm.utils.b12x:get_b12x_paged_attention")
    pages, queries = lab.pages(64), DECODES if mode == "decode" else PREFILLS
    keys, values = (pages.cache(_KV_HEADS, _SIZE, dtype=cache_dtype) for _ in range(2))
    query, table = lab.normal(sum(queries), _HEADS, _SIZE, dtype="bfloat16"), pages.table()
    lists = {"cache_seqlens": ints(LENGTHS), "cu_seqlens_q": starts(queries), "window_left": window_left}
    columns = table.shape[1] - missing_columns
    shared: dict[str, Any] = {
        "device": query.device,
        "kv_dtype": keys.dtype,
        "num_q_heads": _HEADS,
        "num_kv_heads": _KV_HEADS,
        "head_dim_qk": _SIZE,
        "head_dim_vo": _SIZE,
        "page_size": pages.size,
    }
    sizes = {"batch": _REQUESTS, "max_cache_page_count": columns, "window_left": window_left}
    if mode == "decode":
        needed = lab.call(library.decode_graph_capacity, q_dtype=query.dtype, **shared, **sizes)
    else:
        sizes["total_q_capacity"] = len(query)
        needed = lab.call(library.extend_graph_capacity, q_dtype=query.dtype, **shared, **sizes)
    caps = library.Caps(
        mode=mode,
        dtype=query.dtype,
        max_total_q=len(query),
        max_batch=_REQUESTS,
        max_page_table_width=columns,
        max_work_items=needed.max_work_items,
        max_partial_rows=needed.max_partial_rows if mode == "decode" else 0,
        num_cache_pages=pages.total,
        use_cuda_graph=True,
        copy_runtime_metadata=mode == "decode",
        **shared,
    )
    plan = lab.call(library.plan, caps)
    if mode == "decode":
        lab.call(plan.prepare_decode_graph_replay_state, max_page_table_width=columns, **sizes)
    else:
        lab.call(plan.prepare_graph_replay_state, page_table=table, active_total_q=len(query), **lists)
    out, scales = unwritten(*query.shape, dtype="bfloat16"), {"k_descale": 1.5, "v_descale": 0.25}
    binding = lab.call(
        plan.bind,
        scratch=torch.zeros(plan.layout.nbytes, dtype=torch.uint8, device="cuda"),
        q=query,
        k_cache=keys,
        v_cache=values,
        output=out,
        page_table=table,
        **lists,
        **{name: ints([each] * _REQUESTS, "float32") for name, each in scales.items() if cache_dtype == FP8},
    )
    lab.call(library.run, binding=binding)
    return {"out": close(out)}
