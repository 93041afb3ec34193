"""Has a worker's connector report the loads that kvguard fails, so that the news travels as a real one's."""

from collections.abc import Callable
from typing import Any

from pytest_kvguard.inside.probe import notes
from pytest_kvguard.support.patching import after, around, has


def is_reported_by_worker(config: Any, connector: Any) -> bool:
    """Of several workers, one would report before the others have ended their parts of the load."""
    can_report = has(connector, "get_transfer_results", "get_block_ids_with_load_errors")
    return can_report and config.parallel_config.world_size == 1


class LoadErrors:
    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._doomed: dict[str, list[int] | None] = {}  # by request id, while its load is in flight
        self._unreported: set[int] = set()

    def follow(self) -> None:
        from vllm.distributed import kv_transfer

        connector = kv_transfer.get_kv_transfer_group() if kv_transfer.has_kv_transfer_group() else None
        if is_reported_by_worker(self._worker.vllm_config, connector):
            around(self._worker, "execute_model", self._execute)
            after(connector, "get_transfer_results", self._end_loads)
            around(connector, "get_block_ids_with_load_errors", self._report)

    def _execute(self, original: Callable[..., Any], output: Any, *args: Any, **kwargs: Any) -> Any:
        self._doomed |= notes.of(output).doomed
        return original(output, *args, **kwargs)

    def _end_loads(self, results: Any) -> None:
        for request_id in results.finished_recving or ():
            blocks = self._doomed.pop(request_id, [])
            if blocks is None:
                results.failed_recving = {*results.failed_recving, request_id}
            else:
                self._unreported.update(blocks)

    def _report(self, original: Callable[..., Any]) -> set[int]:
        blocks, self._unreported = self._unreported, set()
        return {*original(), *blocks}
