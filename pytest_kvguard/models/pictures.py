"""The images that requests hold: seeded noise."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from pytest_kvguard.domain.images import ImageLayout


def draw(layout: ImageLayout, seed: int) -> Image.Image:
    pixels = np.random.default_rng(seed).integers(256, size=(layout.height, layout.width, 3), dtype=np.uint8)
    return Image.fromarray(pixels)


def of_prompt(layout: ImageLayout, prompt: Sequence[int]) -> list[Image.Image]:
    return [draw(layout, seed) for seed in layout.seeds(prompt)]
