"""A kernel hook that breaks what a runner keeps or derives, in the way that the engine's seed picks."""

import contextlib

from pytest_kvguard.support.patching import after, around

LOW_BOUND, KEEPS_REQUESTS, LOSES_HISTORY, SHORT_INDEX, SHIFTS_VALUES, HASHES_NO_NEXT_TOKEN = range(301, 307)
KEEPS_GRAPHS, KEEPS_CACHE, KEEPS_PROFILED_CACHE, CAPS_TOO_LOW, STAYS_MAPPED, ONE_BACKEND = range(307, 313)
NAMES_ARGUMENTS, GOES_ROUND_FORWARD = 313, 314  # which are no faults
SLEEPS_WITH_PAGES, SLEEPS_WITH_ALL, DROPS_ADAPTERS = range(315, 318)  # the last is a mend
HAS_NO_POOL, KEEPS_MODEL, KEEPS_ENCODED, LOSES_LOAD_ERRORS, FORGETS_IMAGES = range(318, 323)


def register(_kernels):
    from vllm.v1.worker.gpu_worker import Worker

    def load(original, worker, *args, **kwargs):
        if prepare := _BREAKERS.get(worker.model_config.seed):
            prepare(worker)
        return original(worker, *args, **kwargs)

    around(Worker, "load_model", load)


def _low_bound(worker):
    def lower(batch):
        bounds = batch.seq_lens_cpu_upper_bound  # but for the longest, which sizes the kernel
        batch.seq_lens_cpu_upper_bound = bounds - (bounds < bounds.max()).int()

    after(worker.model_runner, "prepare_inputs", lower)


def _keeps_requests(worker):
    runner = worker.model_runner
    runner.ever_run = set()
    after(runner, "prepare_inputs", lambda batch: runner.ever_run.update(batch.req_ids))


def _loses_history(worker):
    runner = worker.model_runner

    def lose(batch):
        for request_id in batch.req_ids:
            runner.req_states.all_token_ids.gpu[runner.req_states.req_id_to_index[request_id], :1].fill_(0)

    after(runner, "prepare_inputs", lose)


def _short_index(_worker):
    from vllm.v1.attention.backends.mla import indexer

    after(indexer, "build_prefill_chunk_metadata", lambda chunk: chunk.cu_seqlen_ke[-1:].sub_(1))


def _shifts_values(_worker):
    from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl

    def store(original, impl, layer, key, value, *rest):
        return original(impl, layer, key, value + 0.2, *rest)

    around(TritonAttentionImpl, "do_kv_cache_update", store)


def _attend_through(call):
    """Has each layer call its backend in another way."""

    def prepare(worker):
        def wrap_layers(_result):
            for layer in worker.vllm_config.compilation_config.static_forward_context.values():
                around(layer.impl, "forward", call)

        after(worker, "compile_or_warm_up_model", wrap_layers)

    return prepare


def _with_names(forward, *args, **kwargs):
    names = ("layer", "query", "key", "value", "kv_cache", "attn_metadata")
    return forward(**dict(zip(names, args, strict=True)), **kwargs)


def _round_forward(_forward, layer, *args, **kwargs):
    return type(layer.impl).forward(layer.impl, layer, *args, **kwargs)


def _hashes_no_next_token(_worker):
    from vllm.v1.core import kv_cache_utils

    around(kv_cache_utils, "hash_block_tokens", lambda original, *args: original(*args[:3]))


def _forgets_images(_worker):
    """Once their prompt is hashed."""
    from vllm.v1.core import kv_cache_utils

    def keys(original, request, *args):
        found, index = original(request, *args)
        return ([] if request.num_output_tokens else found), index

    around(kv_cache_utils, "_gen_mm_extra_hash_keys", keys)


def _keeps_encoded(worker):
    worker.model_runner.encoder_cache.free_encoder_cache = lambda _hash: None


def _loses_load_errors(_worker):
    from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector

    def lose(results):
        results.invalid_block_ids, results.failed_recving = set(), set()

    after(ActiveKVConnector, "_get_transfer_results", lose)


def _keeps_graphs(worker):
    runner = worker.model_runner
    after(runner, "capture_model", lambda _: vars(runner).update(spare=runner.cudagraph_manager))


def _keeps_cache(_worker):
    from vllm.v1.worker.gpu import model_runner

    model_runner.clear_layer_kv_caches = lambda _layers: None


def _keeps_profiled_cache(_worker):
    from vllm.v1.worker.gpu import cudagraph_utils

    cudagraph_utils.clear_layer_kv_caches = lambda _layers: None


def _caps_too_low(_worker):
    from vllm.v1.worker.extensible_kv_cache import ExtensibleKVCache

    around(
        ExtensibleKVCache, "set_torch_memory_limit", lambda original, cache, size: original(cache, size and 1)
    )


def _stays_mapped(_worker):
    from vllm.v1.worker.extensible_kv_cache import ExtensibleKVCache

    kept = []

    def free(cache):
        kept.append(cache)
        cache.set_torch_memory_limit(None)

    ExtensibleKVCache.free = free


def _sleeps_with_pages(_worker):
    from vllm.v1.worker.extensible_kv_cache import ExtensibleKVCache

    ExtensibleKVCache.release_physical = ExtensibleKVCache.recommit = lambda _cache: None


def _sleeps_with_all(worker):
    worker.sleep_mode_backend.suspend = worker.sleep_mode_backend.resume = lambda *_: None


def _has_no_pool(worker):
    worker._maybe_get_memory_pool_context = lambda *_args, **_kwargs: contextlib.nullcontext()


def _keeps_model(worker):
    runner = worker.model_runner
    after(runner, "load_model", lambda _result: vars(runner).update(spare=runner.model))


def _drops_adapters(worker):
    runner = worker.model_runner
    after(runner, "shutdown", lambda _result: vars(runner).pop("lora_manager"))


def _one_backend(worker):
    worker.vllm_config.attention_config.backend_per_kind = {}


_BREAKERS = {
    LOW_BOUND: _low_bound,
    KEEPS_REQUESTS: _keeps_requests,
    LOSES_HISTORY: _loses_history,
    SHORT_INDEX: _short_index,
    SHIFTS_VALUES: _shifts_values,
    HASHES_NO_NEXT_TOKEN: _hashes_no_next_token,
    FORGETS_IMAGES: _forgets_images,
    KEEPS_ENCODED: _keeps_encoded,
    LOSES_LOAD_ERRORS: _loses_load_errors,
    KEEPS_GRAPHS: _keeps_graphs,
    KEEPS_CACHE: _keeps_cache,
    KEEPS_PROFILED_CACHE: _keeps_profiled_cache,
    CAPS_TOO_LOW: _caps_too_low,
    STAYS_MAPPED: _stays_mapped,
    SLEEPS_WITH_PAGES: _sleeps_with_pages,
    SLEEPS_WITH_ALL: _sleeps_with_all,
    DROPS_ADAPTERS: _drops_adapters,
    HAS_NO_POOL: _has_no_pool,
    KEEPS_MODEL: _keeps_model,
    ONE_BACKEND: _one_backend,
    NAMES_ARGUMENTS: _attend_through(_with_names),
    GOES_ROUND_FORWARD: _attend_through(_round_forward),
}
