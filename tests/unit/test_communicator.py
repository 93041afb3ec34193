"""The virtual GPU's uneven collectives, between two processes."""

import os
import subprocess
import sys

RANKS = """
import os, sys, torch
from pytest_kvguard.domain.errors import KernelRuleError
from pytest_kvguard.virtual_gpu.communicator import Communicator
from pytest_kvguard.virtual_gpu.graphs import collectives

rank = 0 if os.fork() else 1
torch.distributed.init_process_group("gloo", init_method=f"file://{sys.argv[1]}", rank=rank, world_size=2)
world = torch.distributed.group.WORLD
ranks, sizes = Communicator(world, device_group=world), [1, 2]

own = torch.full((sizes[rank], 2), rank + 1.0)
for gathered in ranks.all_gatherv([own, own.to(torch.float8_e4m3fn)], sizes=sizes):
    assert gathered.float().tolist() == [[1, 1], [2, 2], [2, 2]]

collectives.install()
both = torch.empty(2, dtype=torch.float8_e4m3fn)
torch.distributed.all_gather_into_tensor(both, torch.tensor([rank + 1.0]).to(both.dtype))
assert both.float().tolist() == [1, 2]

whole = torch.arange(3.0) + 10 * rank
assert ranks.reduce_scatterv(whole, 0, sizes).tolist() == [[10], [12, 14]][rank]
assert whole.tolist() == [10 * rank + index for index in range(3)]

try:
    ranks.all_gatherv(own, sizes=[3, 3])
except KernelRuleError:
    torch.distributed.barrier()
    os.write(1, b"agreed\\n")
os._exit(0)
"""


def test_ranks_gather_and_scatter_uneven_shares(tmp_path):
    ran = subprocess.run(
        [sys.executable, "-c", RANKS, tmp_path / "rendezvous"],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    assert ran.stdout.count("agreed") == 2, ran.stderr
