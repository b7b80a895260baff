import multiprocessing

import pytest
import torch
import torch.distributed as dist
from simulated_process import on


def take_part(rank, device_type, backend, meeting):
    device = torch.device(device_type, rank)
    getattr(torch, device_type).set_device(rank)
    dist.init_process_group(backend, f"file://{meeting}", rank=rank, world_size=2)
    own = torch.tensor([rank + 1.0], device=device)

    gathered = torch.empty(2, 1, device=device)
    dist.all_gather_into_tensor(gathered, own)
    assert gathered.tolist() == [[1], [2]]
    objects = [None, None]
    dist.all_gather_object(objects, str(device))
    assert objects == [f"{device_type}:0", f"{device_type}:1"]
    dist.all_reduce(own, async_op=True).wait()
    assert own.item() == 3
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(own.cpu())
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("device_type", "backend"),
    [
        on("rocm,devices=2", "cuda", "nccl", GLOO_SOCKET_IFNAME="lo"),
        on("mlu,devices=2", "mlu", "cncl", GLOO_SOCKET_IFNAME="lo"),
    ],
)
def test_two_ranks(device_type, backend, tmp_path):
    arguments = (device_type, backend, tmp_path / "meeting")
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=take_part, args=(rank, *arguments), daemon=True) for rank in (0, 1)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(120)
    assert [process.exitcode for process in ranks] == [0, 0]


@pytest.mark.simulate("mlu")
def test_another_vendors_backend_is_refused():
    assert dist.Backend.backend_capability["cncl"] == ["mlu"]
    with pytest.raises(RuntimeError, match="doesn't have NCCL built in"):
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
