"""The reference's quicker products round as torch's own do."""

import pytest
import torch

from pytest_kvguard.models.half_products import Widened

PRODUCTS = {
    "linear": lambda left, right: torch.nn.functional.linear(left, right[0], None),
    "matmul": torch.matmul,
    "operator": lambda left, right: left @ right,
    "bmm": torch.bmm,
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("product", PRODUCTS.values(), ids=PRODUCTS)
def test_a_product_of_halves_is_summed_in_fp32_and_rounded_once(product, dtype):
    left, right = torch.randn(2, 3, 64, 64, generator=torch.Generator().manual_seed(0)).to(dtype)
    with Widened():
        ours = product(left, right)
    assert ours.dtype == dtype
    assert torch.equal(ours, product(left.float(), right.float()).to(dtype))
    torch.testing.assert_close(ours, product(left, right))
