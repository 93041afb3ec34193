"""Upstream bugs that any model of some kind has, so that no suite can list the cases.

Unlike a suite's known failure, one of these is never owed. So only a finding that names the very place may
stand here: a wrong logprob could have any cause.
"""

from pytest_kvguard.domain.settings import KnownFailure
from pytest_kvguard.support import installation

_BUGS = (
    # Chunked-local attention makes more rows than FlashInfer's builder has room for.
    KnownFailure(
        rule="buffers-cover-batch",
        facts=("chunk-rows",),
        message="builder.paged_kv_last_page_len of",
        vllm=">=0.24,<0.36",
        link="https://github.com/vllm-project/vllm/issues/49980",
    ),
)


def in_this_release() -> list[KnownFailure]:
    return [bug for bug in _BUGS if bug.applies_to(installation.vllm_release())]
