"""One rank of test_several_devices.py's DTensor test."""

import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Partial, Shard, distribute_tensor, init_device_mesh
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


def assert_close(y, whole, placement):
    assert y.placements == (placement,) and y.shape == whole.shape
    local = y.to_local().to("cpu", copy=True)
    if placement.is_partial():
        dist.all_reduce(local)
    else:
        whole = whole.chunk(mesh.size(), placement.dim)[dist.get_rank()]
    torch.testing.assert_close(local, whole.cpu(), atol=1e-3, rtol=1e-4)


def cut(array, axis):
    return distribute_tensor(array.clone(), mesh, [Shard(axis)], src_data_rank=None)


# A feed-forward block that is cut by columns and then by rows communicates nothing.
gate, up, down, bias = (torch.randn(s).to(device) / 8 for s in [(256, 64)] * 2 + [(9, 256), 9])
for format in (None, "int4", "mxfp4"):
    whole = [tk.quantize_weight(w, format) if format else w for w in (gate, up, down)]
    parts = [cut(gate, 0), cut(up, 0), cut(down, 1)]
    if format:
        parts = [tk.quantize_weight(part, format) for part in parts]
        parts[1:] = whole[1].distribute(mesh, [Shard(0)]), whole[2].distribute(mesh, [Shard(-1)])
        assert parts[2].shape == (9, 256) and parts[2].to_local().shape == (9, 128)
        assert_close(parts[0].dequantize(), whole[0].dequantize(), Shard(0))

    def block(x, gate, up, down):
        hidden = tk.gated_linear(x, gate, up)
        return hidden, tk.linear(hidden, down, bias)

    with CommDebugMode() as communication:
        hidden, y = block(x, *parts)
        by_rows = tk.linear(cut(x, 1), whole[0])
    assert communication.get_total_counts() == 0
    expected = block(x, *whole)
    assert_close(hidden, expected[0], Shard(2))
    assert_close(y, expected[1], Partial())
    assert_close(by_rows, tk.linear(x, whole[0]), Shard(1))
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    assert_close(compiled(x, *parts)[1], expected[1], Partial())
codes, scales = tk.fused_rms_norm(expected[0], quant="int8", group_size=128)[::2][:2]
weight = tk.quantize_weight(down, "int8")
for axis, placement in ((0, Shard(2)), (1, Partial())):  # The first is uneven.
    y = tk.linear(
        codes, weight.distribute(mesh, [Shard(axis)]), bias, x_scale=scales, out_dtype="float32"
    )
    assert_close(y, tk.linear(codes, weight, bias, x_scale=scales, out_dtype="float32"), placement)
with pytest.raises(ValueError, match="gate has the placements"):
    tk.gated_linear(x, cut(gate, 1), cut(up, 1))
with pytest.raises(ValueError, match="distribute: its 80 inputs make parts of 40, expected"):
    weight[:, :80].distribute(mesh, [Shard(1)])
print("rank is right")
dist.destroy_process_group()
