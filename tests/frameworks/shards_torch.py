"""One rank of test_several_devices.py's DTensor test."""

import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode

import tvm_kernels as tk

device = sys.argv[1]
dist.init_process_group("gloo")
if device == "cuda":
    torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
mesh = init_device_mesh(device, (dist.get_world_size(),))
torch.manual_seed(0)
x, update, gate, weight, cos, t = (
    torch.randn(shape).to(device)
    for shape in [(4, 5, 64), (4, 5, 64), (4, 1, 64), (64,), (4, 32), (4, 5)]
)
per_head = torch.randn(5, 64).to(device)
CALLS = [
    lambda x, update, t: tk.add_rms_norm(x, update, weight),
    lambda x, update, t: tk.fused_rms_norm(
        x, weight, quant="int8", group_size=32, return_inv_rms=True
    ),
    lambda x, update, t: tk.gate_add_norm_modulate(x, update, gate, weight, gate),
    lambda x, update, t: (
        tk.rms_norm(x),
        tk.layer_norm(x, weight),
        tk.norm_modulate(x, gate, gate),
    ),
    lambda x, update, t: (tk.residual_gate_add(x, update, gate), tk.gated_activation(x, update)),
    lambda x, update, t: (tk.timestep_embedding(t, 16), *tk.merge_attention(x, t, update, t)),
    lambda x, update, t: tk.layer_norm_quantize(x, per_head, gate, "int8"),
    lambda x, update, t: (tk.rope(x[:, :, None], cos[:, None], cos[:, None]),),
]

for axis in (0, 1):  # The second is uneven.
    sharded = [
        distribute_tensor(a.clone(), mesh, [Shard(axis)], src_data_rank=None)
        for a in (x, update, t)
    ]
    for call in CALLS:
        with CommDebugMode() as communication:
            results = call(*sharded)
        assert communication.get_total_counts() == 0
        for result, whole in zip(results, call(x, update, t), strict=True):
            if whole is not None:
                assert result.placements == (Shard(axis),) and result.shape == whole.shape
                assert torch.equal(
                    result.to_local(), whole.chunk(mesh.size(), axis)[dist.get_rank()]
                )
    assert tk.rms_norm(sharded[0], out=sharded[0]) is sharded[0]
    assert torch.equal(
        sharded[0].to_local(), tk.rms_norm(x).chunk(mesh.size(), axis)[dist.get_rank()]
    )
with pytest.raises(ValueError, match=r"weight has shape \[2, 64\]"):  # Each part would broadcast.
    tk.rms_norm(sharded[0], per_head[:2])
print("rank is right")
dist.destroy_process_group()
