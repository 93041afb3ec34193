"""Memory that nothing has written does not hold what an earlier tensor left there."""

import pytest
import torch

MAKERS = {
    "empty": lambda like: torch.empty(like.shape, dtype=like.dtype, device="cuda"),
    "empty_like": torch.empty_like,
    "new_empty": lambda like: like.new_empty(like.shape),
}


@pytest.mark.parametrize("maker", MAKERS)
@pytest.mark.parametrize(("dtype", "junk"), [(torch.float16, 8), (torch.int32, 1)])
def test_a_new_tensor_holds_junk(maker, dtype, junk):
    like = torch.zeros(5, dtype=dtype, device="cuda")
    assert MAKERS[maker](like).tolist() == [junk] * 5
