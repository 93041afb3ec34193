"""Seeded changes to a model's weights: LoRA adapters, and other weights to reload.

The engine and the reference each make them from the checkpoint, by these same functions.
"""

import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from pytest_kvguard.domain.dependencies import Adapter
from pytest_kvguard.domain.errors import SetupError

# An output projection changes the keys of each later layer, in whatever way a model makes those.
_ADAPTED = re.compile(r"(?!.*(vision|visual|audio|mtp)).*attn\.(k_proj|v_proj|o_proj)\.weight")
_RELOADED = re.compile(r".*\.(v_proj|kv_b_proj|o_proj|out_proj)\.weight")
_ADAPTER_STRENGTH = 0.5  # beside the weight that it is added to


def reloaded(folder: Path, seed: int) -> Iterator[tuple[str, Tensor]]:
    """Some rows change their sign. That is exact in any dtype, and leaves the model as noisy as it was."""
    has_changed = False
    for name, weight in _tensors(folder, re.compile(".*")):
        if seed and _RELOADED.fullmatch(name) and _is_plain(weight):
            signs = torch.randint(2, (len(weight), 1), generator=_generator(name, seed), device="cpu") * 2 - 1
            has_changed = True
            yield name, weight * signs.to(weight.dtype)
        else:
            yield name, weight
    if seed and not has_changed:
        raise SetupError(
            "kvguard cannot make other weights for this model: its checkpoint has no unquantised v_proj "
            "or o_proj. Check its twin, or waive feature:weight-reload and name the workloads to run."
        )


def merged(folder: Path, adapter: Adapter | None, seed: int) -> dict[str, Tensor]:
    weights = dict(reloaded(folder, seed))
    if adapter:
        for name, (down, up) in _factors(folder, adapter).items():
            weights[name] = weights[name].float() + up @ down
    return weights


def write_adapter(folder: Path, adapter: Adapter, destination: Path) -> None:
    """In PEFT's format."""
    tensors, modules = {}, set()
    for name, (down, up) in _factors(folder, adapter).items():
        module = name.removesuffix(".weight")
        tensors[f"base_model.model.{module}.lora_A.weight"] = down
        tensors[f"base_model.model.{module}.lora_B.weight"] = up
        modules.add(module.rpartition(".")[2])
    config = {
        "peft_type": "LORA",
        "r": adapter.rank,
        "lora_alpha": adapter.rank,
        "target_modules": sorted(modules),
    }
    destination.mkdir(parents=True, exist_ok=True)
    (destination / "adapter_config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(tensors, destination / "adapter_model.safetensors")


def _factors(folder: Path, adapter: Adapter) -> dict[str, tuple[Tensor, Tensor]]:
    factors = {}
    for name, weight in _tensors(folder, _ADAPTED):
        if _is_plain(weight):
            generator, (rows, columns) = _generator(name, adapter.seed), weight.shape
            down = torch.randn(adapter.rank, columns, generator=generator, device="cpu") / columns**0.5
            scale = _ADAPTER_STRENGTH * float(weight.float().std()) * (columns / adapter.rank) ** 0.5
            up = torch.randn(rows, adapter.rank, generator=generator, device="cpu") * scale
            factors[name] = down.bfloat16().float(), up.bfloat16().float()  # so that no dtype rounds them
    if not factors:
        raise SetupError(
            "kvguard cannot make an adapter for this model: its checkpoint has no unquantised k_proj, v_proj "
            "or o_proj. Check its twin, or waive feature:lora and name the workloads to run."
        )
    return factors


def _tensors(folder: Path, names: re.Pattern[str]) -> Iterator[tuple[str, Tensor]]:
    paths = sorted(folder.glob("*.safetensors"))
    if not paths:
        raise SetupError("This model has no safetensors files, from which adapters and reloads are made.")
    for path in paths:
        with safetensors.safe_open(path, "pt") as file:
            for name in filter(names.fullmatch, file.keys()):
                yield name, file.get_tensor(name)


def _is_plain(weight: Tensor) -> bool:
    return weight.ndim == 2 and weight.is_floating_point() and weight.itemsize > 1


def _generator(name: str, seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(f"{name} {seed}".encode()))
