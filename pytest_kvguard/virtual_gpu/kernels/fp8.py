"""The fp8 formats of a KV cache: one scale for the tensor, or DeepSeek's scale for each group."""

import torch
from torch import Tensor

from pytest_kvguard.virtual_gpu.kernels import rules

PER_TENSOR = {"fp8": rules.FP8, "fp8_e4m3": rules.FP8, "fp8_e5m2": torch.float8_e5m2}
DEEPSEEK = "fp8_ds_mla"
# Its entry: the latent in fp8, a float32 scale for each group of that, and the rotary key as it is.
LATENT, GROUP, ROTARY = 512, 128, 64
_SCALES_END = LATENT + 4 * (LATENT // GROUP)
DEEPSEEK_BYTES = _SCALES_END + 2 * ROTARY
_EXPONENT_BITS = 0xFF << 23


def quantise(values: Tensor, scale: Tensor | float, dtype: torch.dtype = rules.FP8) -> Tensor:
    largest = torch.finfo(dtype).max
    return (values.float() / scale).clamp(-largest, largest).to(dtype)


def pack_latents(latent: Tensor, rotary: Tensor) -> Tensor:
    groups = latent.float().unflatten(-1, (-1, GROUP))
    scales = groups.abs().amax(-1, keepdim=True) / torch.finfo(rules.FP8).max
    scales = scales.clamp(min=1e-4).log2().ceil().exp2()
    parts = (quantise(groups, scales).flatten(-2), scales.flatten(-2), rotary.contiguous())
    return torch.cat([part.view(torch.uint8) for part in parts], dim=-1)


def unpack_with_powers_of_two(entries: Tensor) -> Tensor:
    """A kernel that is promised such scales reads only their exponents."""
    entries = entries.view(torch.uint8).clone()
    entries[..., LATENT:_SCALES_END].view(torch.int32).bitwise_and_(_EXPONENT_BITS)
    return unpack_latents(entries)


def unpack_latents(entries: Tensor) -> Tensor:
    """In bf16, as the kernels hand them on."""
    latent, scales, rotary = entries.view(torch.uint8).tensor_split([LATENT, _SCALES_END], dim=-1)
    groups = latent.view(rules.FP8).float().unflatten(-1, (-1, GROUP))
    latent = (groups * scales.contiguous().view(torch.float32)[..., None]).flatten(-2)
    return torch.cat([latent.bfloat16(), rotary.contiguous().view(torch.bfloat16)], dim=-1)
