"""The tuned interpreter against Triton's own, in processes of their own since both patch for good."""

import os
import subprocess
import sys

KERNEL = """
import sys, torch, triton, triton.language as tl
from pytest_kvguard.virtual_gpu import interpreter, shortcuts

@triton.jit
def mix(ints, wide, floats, out, scalar, N: tl.constexpr):
    i = tl.arange(0, N) + tl.program_id(0) * N
    a, b, x = tl.load(ints + i), tl.load(wide + i), tl.load(floats + i)
    grid = (a[:, None] * 70000 * 70000 - b[None, :]) // 7
    grid += (3 - a)[:, None] % 5 + 1000 // (a * a + 1)[None, :]
    keep = (a < scalar) & (b >= -3) | (x * 0.1 > 0.05)
    total = tl.sum(grid, 1) + tl.where(keep, a & 6, a // scalar)
    tl.store(out + i, total + (1000 * (x - 0.3) * x).to(tl.int64))

@triton.jit
def halves(values, out):
    i = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    x = tl.load(values + i)
    tl.store(out + i, (tl.dot(x, x) + (x * x).to(tl.float32)).to(tl.bfloat16))

if sys.argv[1:]:
    interpreter.install()
    shortcuts.install()
    x = torch.randint(-9, 9, (16, 16)).bfloat16() / 8
    out = torch.empty_like(x)
    halves[(1,)](x, out)
    assert torch.equal(out, (x.float() @ x.float() + (x * x).float()).bfloat16())
torch.manual_seed(0)
out = torch.empty(256, dtype=torch.int64)
ints, wide = torch.randint(-99, 99, (2, 256))
mix[(32,)](ints.int(), wide, torch.randn(256), out, -4, N=8)
print(out.tolist())
"""


def test_shortcuts_change_no_result_and_bfloat16_is_right(tmp_path):
    (tmp_path / "kernel.py").write_text(KERNEL)
    stock, tuned = (
        subprocess.check_output(
            [sys.executable, tmp_path / "kernel.py", *arguments], env={**os.environ, "TRITON_INTERPRET": "1"}
        )
        for arguments in ([], ["tuned"])
    )
    assert stock == tuned
    assert len(set(stock.split())) > 200
