"""Two processes under nccl, as a CUDA tutorial writes it. Each checks its own results."""

import os

import torch
import torch.distributed as dist

rank = int(os.environ["RANK"])
card = rank % torch.cuda.device_count()
torch.cuda.set_device(card)
dist.init_process_group("nccl")

model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1).to(card), device_ids=[card])
for _ in range(3):
    model(torch.full((1, 2), 1.0 + rank)).sum().backward()
assert model.module.weight.grad.tolist() == [[4.5, 4.5]]
assert model.module.weight.device.type == os.environ["HF_ANYDEVICE_SIMULATE"].partition(",")[0]

mine = torch.tensor([1.0 + rank], device="cuda")
parts, joined, names = [mine.clone(), mine.clone()], torch.zeros(2).cuda(), [None, None]
dist.all_gather(parts, mine)
dist.all_gather_into_tensor(joined, mine)
dist.all_gather_object(names, f"rank {rank}")
assert (torch.cat(parts).tolist(), joined.tolist(), names) == ([1, 2], [1, 2], ["rank 0", "rank 1"])

dist.all_reduce(mine, group=dist.new_group([0, 1], backend="nccl"), async_op=True).wait()
assert mine.item() == 3
mine += rank
dist.broadcast(mine, src=1)
assert mine.item() == 4
if rank == 0:
    dist.send(mine * 2, dst=1)
else:
    dist.recv(mine, src=0)
    assert mine.item() == 8
dist.barrier()
dist.destroy_process_group()
