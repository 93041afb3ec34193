"""A kernel hook that makes a healthy vLLM go round one of the probe's hooks, picked by its seed."""

import copy

SKIPS_BUILDER, SKIPS_TWIN_BUILDER, SKIPS_CONTEXT, SKIPS_EXECUTE, HAS_UNKNOWN_KIND, SKIPS_CAPTURE = range(1, 7)
COPIES_METADATA = 7


def split_attention_group(runner):
    """Two attention groups with the same backend and sizes, of one layer each."""
    (whole,) = runner.attn_groups[0]
    runner.attn_groups[0] = []
    for name in whole.layer_names:
        part = copy.copy(whole)
        part.layer_names, part.metadata_builders = [name], [copy.copy(whole.metadata_builders[0])]
        runner.attn_groups[0].append(part)


def go_round(watcher, seed):
    from vllm import forward_context

    worker = watcher.worker
    if seed in (SKIPS_BUILDER, SKIPS_TWIN_BUILDER):
        builder = worker.model_runner.attn_groups[-1][-1].metadata_builders[0]
        del builder.build, builder.update_block_table
    if seed == SKIPS_CONTEXT:
        forward_context.override_forward_context = forward_context.override_forward_context.__wrapped__
    if seed == SKIPS_CAPTURE:  # its graphs were made where the probe did not look
        watcher._graphs._captures.clear()
    if seed == COPIES_METADATA:  # so the layers' own is not known to be what was built
        builder = worker.model_runner.attn_groups[-1][-1].metadata_builders[0]
        build = builder.build
        builder.build = lambda *args, **kwargs: copy.copy(build(*args, **kwargs))
    if seed == SKIPS_EXECUTE:
        del worker.execute_model


def register(kernels):
    from pytest_kvguard import kinds
    from pytest_kvguard.inside.probe import cache_views, groups, hooks
    from pytest_kvguard.support.patching import around

    def ready(original, probe):
        seed = probe.watcher.worker.model_config.seed
        if seed == SKIPS_TWIN_BUILDER:
            split_attention_group(probe.watcher.worker.model_runner)
        if seed == HAS_UNKNOWN_KIND:
            del kinds.KINDS["sliding"]
        original(probe)
        go_round(probe.watcher, seed)

    def begin(original, probe, mode):
        original(probe, mode)
        layers = groups.layers(probe.watcher.worker.vllm_config).values()
        filled = sum(bool(cache_views.tensor_of(layer).all()) for layer in layers)
        print(f"junk fills {filled} of {len(layers)} layers", flush=True)

    around(hooks.WorkerProbe, "_ready", ready)
    around(hooks.WorkerProbe, "_begin", begin)
