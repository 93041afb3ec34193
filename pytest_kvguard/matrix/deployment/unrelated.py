"""The arguments that are known to have nothing to do with KV. Any other is kept, or is a gap."""

import re

from pytest_kvguard.matrix.deployment.sheet import Sheet

SERVER = "for the HTTP server"
MACHINE = "about the deployment's machines, ports or files"
LOGS = "about logs and metrics"
WEIGHTS = "a twin has seeded weights, which are not quantised, and no real routing"
# Each pattern is of an argument's name, with dots that lead into its table.
_ALWAYS = {
    SERVER: (
        r"served_model_name|tokens_only|shutdown_timeout|max_num_queued_(reqs|tokens)|renderer_num_workers"
        r"|allowed_(local_media_path|media_domains)|io_processor_plugin|reasoning_(parser|parser_plugin|config)"
    ),
    MACHINE: (
        r"master_(addr|port)|nnodes|node_rank|device_ids|numa_.*|ray_.*|distributed_executor_backend"
        r"|(cpu_)?distributed_timeout_seconds|data_parallel_(?!size$).*|watchdog_config"
        r"|enable_fault_tolerance|fault_tolerance_config|hf_token|download_dir|model_weights"
        r"|default_mm_loras|mm_encoder_fp8_scale_.*|mm_shm_cache_buffer_name|model_share_config"
        r"|compilation_config\.(cache_dir|debug_dump_path)"
    ),
    LOGS: (
        r"disable_log_stats|aggregate_engine_logging|log_level|logging_config|use_tqdm_on_load"
        r"|otlp_traces_endpoint|collect_detailed_traces|profiler_config|show_hidden_metrics_for_version"
        r"|custom_histogram_buckets|(cudagraph|enable_mfu|per_request_spec_decode)_metrics|jit_monitor_.*"
        r"|enable_(layerwise_nvtx_tracing|logging_iteration_details|mm_processor_stats)"
        r"|fail_on_environ_validation"
    ),
    "about replies, and kvguard brings its own requests": (
        r"seed|(override_)?generation_config|max_logprobs|logprobs_mode|logits_processors|masked_token_ids"
        r"|stream_interval|structured_outputs_config"
    ),
}
_FOR_A_TWIN = {
    WEIGHTS: (
        r"(speculative_config\.)?(quantization|moe_backend)|quantization_config|allow_deprecated_quantization"
        r"|speculative_config\.draft_(lm_head_quantization|load_config|enable_eplb)"
        r"|(kernel_config\.)?(moe_backend|linear_backend.*|enable_flashinfer_autotune)|all2all_backend"
        r"|enable_eplb|eplb_config|expert_placement_strategy|enable_ep_weight_filter"
        r"|load_format|config_format|model_loader_extra_config|ignore_patterns|pt_load_map_location"
        r"|(shuffle_)?safetensors_.*|max_parallel_loading_workers|code_revision"
        r"|cpu_offload_(gb|params)|offload_(backend|group_size|num_in_group|prefetch_step|params)"
    ),
    "a twin has no tokenizer": r"tokenizer(_mode|_revision)?|skip_tokenizer_init",
}


def ignore(sheet: Sheet, is_twin: bool) -> None:
    for reasons in (_ALWAYS, _FOR_A_TWIN) if is_twin else (_ALWAYS,):
        for reason, pattern in reasons.items():
            for name in list(sheet.engine):
                for keys in [(name,), *((name, key) for key in sheet.table(name))]:
                    if re.fullmatch(pattern, ".".join(keys)):
                        sheet.ignore(keys, reason)
