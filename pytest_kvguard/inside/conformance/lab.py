"""What a trial's call works with: seeded inputs, and a way to reach a kernel."""

import importlib
import itertools
import math
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pytest_kvguard.support.trial_results import Output

Outputs = dict[str, Output]
Lengths = Sequence[int]

# No length fills its last page, and one wrong token among the longest still shows.
LENGTHS = (199, 77, 131)
DECODES = (1, 1, 1)
PREFILLS = (150, 1, 20)
# Kernels round their weights and partial sums to 16 bits, and may multiply float32 with as few digits.
TOLERANCES = {torch.bfloat16: 0.025, torch.float16: 0.005, torch.float32: 0.01}
FP8 = "float8_e4m3fn"
_FP8_TOLERANCE = 0.08  # with an fp8 query, a kernel rounds its weights to three bits
_WORKSPACE_BYTES = 394 << 20  # what vLLM gives FlashInfer


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def softmax_scale(head_size: int) -> float:
    """Not the default, so that ignoring it shows; and low, so that every token has some weight."""
    return float(0.6 * head_size**-0.5)


def ints(values: Any, dtype: str = "int32", device: str = "cuda") -> Tensor:
    return torch.tensor(values, dtype=torch_dtype(dtype)).to(device)


def starts(lengths: Lengths, device: str = "cuda") -> Tensor:
    return ints([0, *itertools.accumulate(lengths)], device=device)


def totals(rank: int) -> Tensor:
    """Each request's whole length, if this rank of two holds LENGTHS positions, the newest among them."""
    return ints([2 * length - 1 + rank for length in LENGTHS])


def unwritten(*shape: int, dtype: str) -> Tensor:
    """An output buffer in which whatever a kernel skips stays NaN."""
    return torch.full(shape, torch.nan, dtype=torch_dtype(dtype)).to("cuda")


def exact(tensor: Tensor) -> Output:
    return close(tensor, 0)


def close(tensor: Tensor, tolerance: float | None = None) -> Output:
    values = tensor.cpu().to(torch.float64).numpy()
    dtype = str(tensor.dtype).removeprefix("torch.")
    return Output(dtype, values, TOLERANCES[tensor.dtype] if tolerance is None else tolerance)


def attended(out: Tensor, query_dtype: str) -> Output:
    return close(out, _FP8_TOLERANCE if query_dtype == FP8 else None)


class Lab:
    def __init__(self, seed: int, is_virtual: bool) -> None:
        self.is_virtual = is_virtual
        self.kernel_raised = False
        self._generator = torch.Generator().manual_seed(seed)

    def call(self, kernel: str | Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls a kernel, or `module:name`. Only what is raised in here can count as a refusal."""
        function = pkgutil.resolve_name(kernel) if isinstance(kernel, str) else kernel
        try:
            result = function(*args, **kwargs)
            torch.cuda.synchronize()
        except Exception:
            self.kernel_raised = True
            raise
        return result

    def call_op(self, name: str, /, *args: Any) -> Any:
        """Calls one of vLLM's compiled ops that has no Python wrapper."""
        importlib.import_module("vllm._custom_ops")  # which registers it
        return self.call(getattr(torch.ops._C, name), *args)

    def normal(self, *shape: int, dtype: str = "float32") -> Tensor:
        # Clipped short of 3.5, where an fp8 scale would sit on the edge between two powers of two.
        values = torch.randn(shape, generator=self._generator).clamp(-3.25, 3.25)
        return values.to(torch_dtype(dtype)).to("cuda")

    def shuffled(self, count: int) -> list[int]:
        return torch.randperm(count, generator=self._generator).tolist()

    def workspace(self, dtype: torch.dtype = torch.uint8) -> Tensor:
        allocate = torch.empty if self.is_virtual else torch.zeros  # no reference touches it
        return allocate(_WORKSPACE_BYTES, dtype=dtype, device="cuda")

    def pages(self, size: int, lengths: Lengths = LENGTHS) -> "Pages":
        counts = [math.ceil(length / size) for length in lengths]
        total = sum(counts) + 3
        free = (page + 1 for page in self.shuffled(total - 1))  # page 0 is vLLM's null block
        return Pages(self, size, lengths, total, [list(itertools.islice(free, count)) for count in counts])


@dataclass(frozen=True)
class Pages:
    """Some requests, on pages scattered through a small pool."""

    lab: Lab
    size: int
    lengths: Lengths
    total: int
    owned: list[list[int]]

    def cache(self, *entry: int, dtype: str) -> Tensor:
        """Shaped (pages, page size, *entry). Unused slots hold other values, so reading one shows."""
        return self.lab.normal(self.total, self.size, *entry, dtype=dtype)

    def packed_latents(self) -> Tensor:
        """DeepSeek's fp8 layout: 512 values, a scale for each 128 of them, and the rotary key in bf16."""
        entries = self.cache(576, dtype="bfloat16")
        latent, rotary = entries[..., :512].to(torch_dtype(FP8)), entries[..., 512:].contiguous()
        scales = ints([[[0.5, 1, 2, 1]] * self.size] * self.total, "float32")
        return torch.cat([part.view(torch.uint8) for part in (latent, scales, rotary)], dim=-1)

    def table(self, dtype: str = "int32", extra_rows: int = 0, columns: int | None = None) -> Tensor:
        """Unless told otherwise, a row covers a multiple of 512 tokens."""
        columns = columns or math.ceil(max(self.lengths) / 512) * math.ceil(512 / self.size)
        rows = self.owned + [[] for _ in range(extra_rows)]
        return ints([row + [0] * (columns - len(row)) for row in rows], dtype)

    def slots(self, request: int) -> list[int]:
        pages = self.owned[request]
        return [pages[at // self.size] * self.size + at % self.size for at in range(self.lengths[request])]

    def all_slots(self) -> list[int]:
        return [slot for request in range(len(self.lengths)) for slot in self.slots(request)]

    def slot_lists(self, width: int) -> Tensor:
        """For sparse kernels: a row of slots for each request, padded with -1."""
        rows = [self.slots(request) for request in range(len(self.lengths))]
        return ints([row + [-1] * (width - len(row)) for row in rows])

    def ragged(self, *entry: int, dtype: str) -> Tensor:
        """The requests' entries end to end, for kernels that take no table."""
        return self.cache(*entry, dtype=dtype).flatten(0, 1)[ints(self.all_slots(), "int64")]
