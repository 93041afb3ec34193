"""From a geometry finding to the expressions with which a script reads the same sizes in a worker."""

import re

from pytest_kvguard.domain.findings import Finding

# In the other rules' findings the runner's value is the right one, which a healthy vLLM has too.
_OF_A_WRONG_SIZE = (
    "block-size-agrees",
    "buffer-matches-table",
    "buffers-cover-batch",
    "length-agrees",
    "table-covers-length",
)
_EVIDENCE = re.compile(r"^(\S.*?) {3,}(\S.*?) {3,}(\S.*)$", re.MULTILINE)
# Any other ending says that the value was worked out, and is kept nowhere.
_IN_RUNNER = re.compile(r"runner((?:\.\w+|\[\d+\])+)( rows)?(?:$| of |, covering )")
_IN_CONFIG = {
    "max_model_len": "worker.model_config.max_model_len",
    "max_num_seqs": "worker.scheduler_config.max_num_seqs",
    "step tokens": "worker.scheduler_config.max_num_batched_tokens",
}
_AGAINST_THE_GROUPS_BLOCKS = "Slots are computed for "  # elsewhere a tensor's size is not its group's


def in_worker(finding: Finding) -> dict[str, int]:
    """Each expression, with the value that it had. Empty if one side is unread: that may be the wrong one."""
    if finding.rule not in _OF_A_WRONG_SIZE:
        return {}
    sizes = {}
    for label, value, where in _EVIDENCE.findall(finding.message):
        if (expression := _expression(finding, label, where)) is None:
            return {}
        sizes[expression] = int(value)
    return sizes


def _expression(finding: Finding, label: str, where: str) -> str | None:
    if in_runner := _IN_RUNNER.match(where):
        held = "worker.model_runner" + in_runner[1].replace(".builder.", ".get_metadata_builder().")
        return f"size({held}, axis=0)" if in_runner[2] else f"size({held})"
    if label in ("KV cache", "KV group") and _AGAINST_THE_GROUPS_BLOCKS in finding.message:
        group = f"worker.model_runner.kv_cache_config.kv_cache_groups[{finding.group}]"
        return f"{group}.kv_cache_spec.block_size"
    return _IN_CONFIG.get(label)
