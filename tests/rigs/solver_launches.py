"""Count what the solver asks of the simulated GPU for the layers of Granite 3.2 2B. Prints the counters as JSON."""

from rigs import simulated_gpu as gpu  # isort: skip

import json

import torch

from benchmarks.granite import GRANITE
from shrinklab.models.footprint import Shape
from shrinklab.quantization.matched import columns, solver
from shrinklab.quantization.matched.grid import Grid

if __name__ == "__main__":
    shape = Shape.of(GRANITE)
    hidden, wide, qkv = shape.hidden, shape.intermediate, (shape.heads + 2 * shape.kv_heads) * shape.head_dim
    assert columns.kernel_works(gpu.DEVICE, Grid(4, 128))  # once in a run, so it is left out of a block's counts
    gpu.insert(gpu.L4, meta=True)
    for rows, width in ((qkv, hidden), (hidden, hidden), (2 * wide, hidden), (hidden, wide)):
        W, H = torch.empty(rows, width, device=gpu.DEVICE), torch.empty(width, width, device=gpu.DEVICE)
        solver.quantize(solver.retarget(W, H, W, 0.05), H, Grid(4, 128), 0.05)
    print(json.dumps({name: shape.blocks * gpu.COUNTS[name] for name in ("launches", "waits")}))
