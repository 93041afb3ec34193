"""Whether a worker lets go of its caches and graphs: after profiling, in a sleep and at a shutdown."""

import collections
import traceback
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from pytest_kvguard.domain.steps import Lapse
from pytest_kvguard.inside.probe import groups
from pytest_kvguard.support.patching import after, around, attributes, need
from pytest_kvguard.virtual_gpu import sleep
from pytest_kvguard.virtual_gpu.memory import DRIVER

_NO_HOLDERS = (type, types.ModuleType, types.FunctionType, types.MethodType, str, int, float, type(None))
_LEAST_SHARE = 0.5  # of the free memory, that a cap must leave to torch's allocator


class Memory:
    """For a case with the check `memory`. It only takes notes, until that calls `shut_down`."""

    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._caches: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._lapses: list[Lapse] = []
        self._is_followed = self._is_profiling = self._has_profiled_with_cache = self.is_shut_down = False

    def follow(self) -> None:
        self._is_followed = True
        after(self._worker.model_runner, "initialize_kv_cache", lambda _result: self._note_caches())
        around(self._worker, "determine_available_memory", self._profile)
        if self._worker.model_config.enable_sleep_mode:
            after(self._worker, "sleep", lambda _result: self._judge_sleep())

    def shut_down(self) -> tuple[list[Lapse], bool] | None:
        """Also gives whether its profiling made a cache. None if it saw no cache being made."""
        if self._is_followed:
            self._note_caches()  # a cache that has grown since is bound anew
        if not self._caches:
            return None
        runner, self.is_shut_down = self._worker.model_runner, True
        model, is_unmapped = (
            need(runner, "get_model")(),
            getattr(runner, "extensible_kv_cache", None) is not None,
        )
        self._lapses += _wrong_cap()
        try:
            self._worker.shutdown()
        except Exception as error:
            told = "".join(traceback.format_exception(error)[-3:])
            return [*self._lapses, Lapse("shutdown-frees-memory", f"Its shutdown raised:\n{told}")], False
        if is_unmapped:  # its views then keep no memory
            self._caches.clear()
        held = [
            *self._held(runner, "runner", with_weights=True),
            *self._held(model, "model", with_graphs=False),
        ]
        for what in filter(None, [*held, _left_behind()]):
            self._lapses.append(Lapse("shutdown-frees-memory", f"After its shutdown, {what}."))
        return self._lapses, self._has_profiled_with_cache

    def _bound_caches(self) -> Iterator[torch.UntypedStorage]:
        for layer in groups.layers(self._worker.vllm_config).values():
            for _, part in _reachable(getattr(layer, "kv_cache", None)):
                if isinstance(part, torch.Tensor) and part.numel():
                    yield part.untyped_storage()

    def _note_caches(self) -> None:
        for storage in self._bound_caches():
            self._caches.add(storage)
            self._has_profiled_with_cache |= self._is_profiling

    def _profile(self, original: Callable[..., Any]) -> Any:
        self._is_profiling = True
        try:
            return original()
        finally:
            self._is_profiling = False
            if self._has_profiled_with_cache:
                for held in self._held(self._worker.model_runner, "runner"):
                    self._lapses.append(Lapse("profiling-frees-memory", f"After profiling, {held}."))

    def _judge_sleep(self) -> None:
        is_awake = any(map(_is_fixed_and_mapped, self._bound_caches()))
        what = "the KV cache is still mapped" if is_awake else _still_mapped()
        if what and (lapse := Lapse("sleep-frees-memory", f"While it sleeps, {what}.")) not in self._lapses:
            self._lapses.append(lapse)

    def _held(self, root: Any, name: str, with_weights: bool = False, with_graphs: bool = True) -> list[str]:
        """The nearest of each kind under each attribute, so that a known leak hides no other."""
        nearest: dict[tuple[str, str], str] = {}
        for path, value in _reachable(root):
            if isinstance(value, torch.nn.Parameter) and with_weights and value.numel() > 1:
                what = "weights are"
            elif isinstance(value, torch.Tensor) and self._is_cache(value):
                what = "the KV cache is"
            elif isinstance(value, torch.cuda.CUDAGraph) and with_graphs:
                what = "a graph is"
            else:
                continue
            nearest.setdefault((path[0], what), f"{what} still held by {name}{''.join(path)}")
        return list(nearest.values())

    def _is_cache(self, tensor: torch.Tensor) -> bool:
        return torch._C._has_storage(tensor) and tensor.untyped_storage() in self._caches


def _reachable(root: Any) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Nearest first, by attributes and containers. What kvguard's own objects hold is left out."""
    waiting: collections.deque[tuple[tuple[str, ...], Any]] = collections.deque([((), root)])
    seen = {id(root)}
    while waiting:
        path, value = waiting.popleft()
        yield path, value
        for step, part in _parts(value):
            if id(part) not in seen and not isinstance(part, _NO_HOLDERS):
                seen.add(id(part))
                waiting.append(((*path, step), part))


def _parts(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, torch.Tensor) or type(value).__module__.startswith("pytest_kvguard."):
        return []
    if isinstance(value, torch.fx.GraphModule):  # a compiler's, whose tensors are only examples
        return []
    if isinstance(value, dict):
        return [(f"[{str(key)[:40]}]", part) for key, part in value.items()]
    if isinstance(value, list | tuple | set | collections.deque):
        return [(f"[{index}]", part) for index, part in enumerate(value)]
    return [(f".{name}", part) for name, part in attributes(value).items()]


def _wrong_cap() -> list[Lapse]:
    free, total = torch.cuda.mem_get_info()
    cap = torch.cuda.get_per_process_memory_fraction() * total - torch.cuda.memory_reserved()
    if cap >= _LEAST_SHARE * free - (1 << 30):
        return []
    message = f"torch's allocator may take {cap / 2**30:.1f} GiB more, where {free / 2**30:.1f} are free."
    return [Lapse("allocator-has-room", message)]


def _left_behind() -> str | None:
    if (share := torch.cuda.get_per_process_memory_fraction()) < 1:
        return f"torch's allocator is still held to {share:.0%} of the device"
    return _still_mapped()


def _is_fixed_and_mapped(storage: torch.UntypedStorage) -> bool:
    """It can be told only on the virtual GPU, whose memory is the host's."""
    address = storage.data_ptr()
    return (
        storage.device.type == "cpu" and not DRIVER.has_reserved(address) and not sleep.has_unmapped(address)
    )


def _still_mapped() -> str | None:
    free, total = DRIVER.memory_info()  # a real GPU's own count has all else that runs on it
    if free < total:
        return f"{(total - free) >> 20} MiB of the KV cache are still mapped"
    return None
