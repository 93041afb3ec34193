"""Faults in what a block's hash covers, and in what an engine forgets as it sleeps."""

from collections.abc import Callable
from typing import Any

from pytest_kvguard.inside.faults.startup import Fired
from pytest_kvguard.inside.probe.watcher import StepWatcher
from pytest_kvguard.support.patching import around, need


def _hash_without(attribute: str) -> Callable[[Any, Fired], None]:
    def inject(_scheduler: Any, fired: Fired) -> None:
        from vllm.v1.core import kv_cache_utils

        def keys(original: Callable[..., Any], request: Any, *args: Any, **kwargs: Any) -> Any:
            value = getattr(request, attribute)
            if value is not None:
                fired()
            setattr(request, attribute, None)
            try:
                return original(request, *args, **kwargs)
            finally:
                setattr(request, attribute, value)

        around(kv_cache_utils, "generate_block_hash_extra_keys", keys)

    return inject


hash_ignores_salt = _hash_without("cache_salt")
hash_ignores_adapter = _hash_without("lora_request")
hash_ignores_embeddings = _hash_without("prompt_embeds")


def hash_ignores_images(_scheduler: Any, fired: Fired) -> None:
    from vllm.v1.core import kv_cache_utils

    def keys(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        found, next_image = original(*args, **kwargs)
        if found:
            fired()
        return [], next_image

    around(kv_cache_utils, "_gen_mm_extra_hash_keys", keys)


def stream_keeps_hash(scheduler: Any, fired: Fired) -> None:
    def update(original: Callable[..., Any], session: Any, *args: Any) -> Any:
        before = list(session.block_hashes)
        result = original(session, *args)
        if session.block_hashes[: len(before)] != before:
            fired()
            session.block_hashes[: len(before)] = before
        return result

    around(scheduler, "_update_request_as_session", update)


def sleep_keeps_cache(_scheduler: Any, fired: Fired) -> None:
    from vllm.v1.engine.core import EngineCore

    around(EngineCore, "_reset_caches", lambda *_args, **_kwargs: fired())


def tables_lost_in_sleep(watcher: StepWatcher, fired: Fired) -> None:
    from vllm.v1.worker.gpu.block_table import BlockTables

    def create(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        fired()
        with need(watcher.worker, "_maybe_get_memory_pool_context")("kv_cache"):
            original(*args, **kwargs)

    around(BlockTables, "__init__", create)
