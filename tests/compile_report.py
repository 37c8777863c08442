"""Compile v1 and v2 for the architecture named on the command line, and print each kernel's needs as JSON."""

import json
import sys
from unittest import mock

import torch
import triton
from offline import compiling_for, resources

from flashtrio import BlockMask
from flashtrio.scoring import Scoring
from flashtrio.v1 import backward as v1_backward
from flashtrio.v1 import forward as v1_forward
from flashtrio.v2 import backward as v2_backward
from flashtrio.v2 import forward as v2_forward

PLAIN = Scoring(0.1)
PADDED = Scoring(0.1, False, torch.ones(2, 1, 1, 256, dtype=torch.bool), 0.1, torch.ones(1, dtype=torch.int64))
LOADED = Scoring(0.1, True, torch.ones(2, 2, 256, 256, dtype=torch.bool), 0.1, torch.ones(1, dtype=torch.int64))
SPARSE = LOADED._replace(blocks=BlockMask.local(256)._lists)
V1, V2 = (v1_forward, v1_backward), (v2_forward, v2_backward)

cases = [
    (version, head_dim, torch.bfloat16, name, scoring)
    for version in (V1, V2)
    for head_dim in (64, 128, 256)
    for name, scoring in (("plain", PLAIN), ("padded", PADDED), ("loaded", SPARSE if head_dim == 128 else LOADED))
    if name != "padded" or head_dim == 256
] + [(V2, 256, torch.float32, "loaded", LOADED), (V1, 64, torch.bfloat16, "sparse", SPARSE)]

triton.knobs.compilation.disable_line_info = True
report = []
for (forward, backward), head_dim, dtype, name, scoring in cases:
    # Optimising takes ptxas long, and changes only the registers and spills, which are checked for these alone.
    triton.knobs.nvidia.disable_ptxas_opt = (sys.argv[1], name) != ("90", "plain")
    x = torch.zeros(2, 256, 2, head_dim, dtype=dtype)
    with compiling_for(int(sys.argv[1])) as kernels:
        result = forward.forward(x, x, x, scoring)
        backward.backward(x, None, x, x, x, result, scoring)
        if backward is v2_backward and name == "loaded":  # the options that need the most shared memory
            with mock.patch.multiple(backward, v2_prepare=mock.MagicMock(), v2_backward=mock.MagicMock()):  # just done
                backward.backward(x, None, x, x, x, result, scoring._replace(deterministic=True))
    for kernel in kernels:
        case = {"kernel": kernel.name, "head_dim": head_dim, "dtype": str(dtype), "options": name}
        matmul = next((op for op in ("wgmma", "mma.sync") if op in kernel.asm["ptx"]), None)
        report.append(case | resources(kernel) | {"matmul": matmul})
print(json.dumps(report))
