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
# A line of evidence. Any other ending says that its value was worked out, and is kept nowhere.
_IN_RUNNER = re.compile(r" (\d+) +runner((?:\.\w+|\[\d+\])+)( rows)?(?:$| of |, covering )", re.MULTILINE)
# These findings have a side that a script does not read, and the other may be the healthy one.
_HAS_UNREAD_SIDE = re.compile(", in blocks of | blocks in a tensor of ")
_LENGTH = re.compile(r"^max_model_len +(\d+) ", re.MULTILINE)


def in_worker(finding: Finding) -> dict[str, int]:
    """Each expression, with the value that it had. Empty if these would not show the finding."""
    if finding.rule not in _OF_A_WRONG_SIZE or _HAS_UNREAD_SIDE.search(finding.message):
        return {}
    sizes = {}
    for value, place, is_of_rows in _IN_RUNNER.findall(finding.message):
        held = "worker.model_runner" + place.replace(".builder.", ".get_metadata_builder().")
        sizes[f"size({held}, axis=0)" if is_of_rows else f"size({held})"] = int(value)
    if sizes and (length := _LENGTH.search(finding.message)):
        sizes["worker.model_config.max_model_len"] = int(length[1])
    return sizes
