"""Connectors and event publishers, without the peers, ports and stores that a line gives them."""

from typing import Any

from pytest_kvguard.matrix.deployment import unrelated
from pytest_kvguard.matrix.deployment.sheet import Sheet

_CONFIG, _EXTRA = "kv_transfer_config", "kv_connector_extra_config"
_ANY = None
# For each connector that kvguard can run: the settings that reach nothing outside, and their harmless values.
_HARMLESS: dict[str, dict[str, tuple[Any, ...] | None]] = {
    "OffloadingConnector": {
        **dict.fromkeys(("cpu_bytes_to_use", "num_cpu_blocks", "block_size", "blocks_per_chunk"), _ANY),
        **dict.fromkeys(("store_threshold", "max_tracker_size", "offload_prompt_only"), _ANY),
        **dict.fromkeys(("canonical_layout", "sync_load_budget_bytes", "self_describing_kv_events"), _ANY),
        "eviction_policy": ("lru", "arc"),
        "spec_name": ("CPUOffloadingSpec",),
    },
    "SimpleCPUOffloadConnector": {
        **dict.fromkeys(("cpu_bytes_to_use", "cpu_bytes_to_use_per_rank", "num_cpu_blocks"), _ANY),
        "lazy_offload": _ANY,
        "kv_offload_backend": ("cpu",),
    },
    "ExampleConnector": {},
    "NixlConnector": {
        **dict.fromkeys(
            ("bidirectional_kv_xfer", "kv_recompute_threshold", "enforce_handshake_compat"), _ANY
        ),
        "decoder_kv_blocks_ttl": _ANY,
        "backends": (["UCX"],),
    },
}
_KEPT = ("kv_connector", "kv_role", "kv_buffer_device", "kv_load_failure_policy", "enable_permute_local_kv")
_ADDRESSES = ("engine_id", "kv_ip", "kv_port", "kv_rank", "kv_parallel_size", "kv_buffer_size")
_EXTRA_ADDRESSES = (
    "shared_storage_path",
    "ucx_backend_params",
    "num_threads",
    "enable_telemetry",
    "kv_lease_duration",
)
_NEEDS_A_PEER = "it needs a peer or a store, and kvguard contacts none"
# Several times what a twin's pool holds.
_HOST_GIBIBYTES, _HOST_BLOCKS = 0.25, 2048


def isolate(sheet: Sheet) -> None:
    _isolate_connector(sheet)
    if sheet.get("kv_offloading_size") and sheet.get("kv_offloading_backend", "native") != "native":
        sheet.gap("kv_offloading_backend", _NEEDS_A_PEER)
        sheet.ignore("kv_offloading_size", "of no use without an argument that is left out")
    if sheet.get(("ec_transfer_config", "ec_connector")):
        sheet.gap("ec_transfer_config", _NEEDS_A_PEER)
    if sheet.get(("kv_events_config", "enable_kv_cache_events")):  # the block pool still makes the events
        quiet = {"enable_kv_cache_events": True, "publisher": "null"}
        sheet.replace("kv_events_config", quiet, "to events that are made but not published")
    else:
        sheet.ignore("kv_events_config", unrelated.MACHINE)
    for name in ("ec_transfer_config", "ec_events_config"):
        sheet.ignore(name, unrelated.MACHINE)


def _isolate_connector(sheet: Sheet) -> None:
    config = sheet.table(_CONFIG)
    name = config.get("kv_connector")
    if not name and not sheet.get("kv_offloading_size"):
        sheet.ignore(_CONFIG, unrelated.MACHINE)
        return
    if name and (name not in _HARMLESS or config.get("kv_connector_module_path")):
        sheet.gap(_CONFIG, f"{name} may need a peer or a store, and kvguard contacts none")
        return
    for key in config:
        if key in _ADDRESSES:
            sheet.ignore((_CONFIG, key), unrelated.MACHINE)
        elif key not in (*_KEPT, _EXTRA) and config[key] is not None:
            sheet.gap((_CONFIG, key), "kvguard does not know that it is harmless")
    harmless = _HARMLESS[name or "OffloadingConnector"]
    for key, value in sheet.table(_CONFIG, _EXTRA).items():
        if key in _EXTRA_ADDRESSES:
            sheet.ignore((_CONFIG, _EXTRA, key), unrelated.MACHINE)
        elif key not in harmless or value not in (harmless[key] or (value,)):
            sheet.gap((_CONFIG, _EXTRA, key), "it may reach a peer or a store, and kvguard contacts none")


def scale(sheet: Sheet) -> None:
    sheet.cap("kv_offloading_size", _HOST_GIBIBYTES)
    host_bytes = int(_HOST_GIBIBYTES * 2**30)
    limits = {"cpu_bytes_to_use": host_bytes, "cpu_bytes_to_use_per_rank": host_bytes}
    for key, most in {**limits, "num_cpu_blocks": _HOST_BLOCKS}.items():
        value = sheet.get((_CONFIG, _EXTRA, key))
        if value is not None and not (isinstance(value, int | float) and value <= most):  # text counts too
            sheet.scale((_CONFIG, _EXTRA, key), most)
    config, extra = sheet.table(_CONFIG), sheet.table(_CONFIG, _EXTRA)
    if config.get("kv_connector") == "SimpleCPUOffloadConnector" and not limits.keys() & extra.keys():
        sheet.scale_default((_CONFIG, _EXTRA, "cpu_bytes_to_use"), host_bytes)  # it would fill 8 GiB
