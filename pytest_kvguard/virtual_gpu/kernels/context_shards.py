"""Attention over one rank's share of each context, as under decode context parallelism."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from pytest_kvguard.virtual_gpu.kernels import paged, rules


def require_shards(kernel: str, ranks: int, rank: int, requests: int, **totals: Tensor | None) -> None:
    rules.require(0 <= rank < ranks, kernel, f"there is no context-parallel rank {rank} of {ranks}")
    for name, tensor in totals.items():
        rules.require(ranks == 1 or tensor is not None, kernel, f"context parallelism needs {name}")
    rules.require_indices(kernel, **totals)
    rules.require_shape(kernel, [requests], **totals)


@dataclass(frozen=True)
class Shards:
    ranks: int
    rank: int
    totals: list[int]  # each request's tokens on all ranks
    run: int = 1  # positions are dealt out to the ranks this many at a time

    def attend(
        self,
        query: Tensor,
        rows: list[slice],
        contexts: Iterable[tuple[Tensor, Tensor]],
        out: Tensor,
        scale: float,
        variant: paged.Variant,
    ) -> Tensor:
        """Causally."""
        log_totals = torch.full(query.shape[:2], -torch.inf, dtype=torch.float32)
        for row, (keys, values), total in zip(rows, contexts, self.totals, strict=True):
            if queries := row.stop - row.start:
                own = torch.arange(len(keys))
                positions = (own // self.run * self.ranks + self.rank) * self.run + own % self.run
                visible = positions <= torch.arange(total - queries, total)[:, None]
                out[row], log_totals[row] = paged.attend(query[row], keys, values, scale, visible, variant)
        return log_totals
