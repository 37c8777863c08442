"""Bytes between HBM and the chip for one head, counted by walking the kernels' loops. No mask, 16-bit inputs.

The count assumes that nothing stays in L2 between passes, which holds when the heads in flight outgrow it.
"""

HALF, FLOAT = 2, 4


def _passes(seqlen: int, block_k: int) -> list[tuple[bool, bool]]:
    """For each block of keys: is it the first, is it the last. Each makes one pass over all the queries."""
    return [(col == 0, col + block_k >= seqlen) for col in range(0, seqlen, block_k)]


def forward_bytes(seqlen: int, head_dim: int, block_k: int) -> int:
    matrix = seqlen * head_dim
    running = (matrix + 2 * seqlen) * FLOAT  # O, m and l
    total = 2 * matrix * HALF  # K and V, once
    for first, last in _passes(seqlen, block_k):
        total += matrix * HALF + (0 if first else running)  # Q comes in, with what the pass before left
        total += matrix * HALF + 3 * seqlen * FLOAT if last else running  # the last pass writes O, LSE, m and l
    return total


def backward_bytes(seqlen: int, head_dim: int, block_k: int) -> int:
    matrix = seqlen * head_dim
    total = 4 * matrix * HALF  # K and V in, dK and dV out, once
    for first, last in _passes(seqlen, block_k):
        total += 3 * matrix * HALF + 2 * seqlen * FLOAT + (0 if first else matrix * FLOAT)  # Q, O, dO, m, l; dQ
        total += matrix * (HALF if last else FLOAT)  # dQ goes back
    return total


def dropout_gain_bytes(seqlen: int, head_dim: int) -> int:
    """With dropout each pass also scales one matrix, O or dO, by 1 / (1 - p)."""
    return 2 * seqlen * head_dim * HALF


# How many times standard attention moves a seqlen x seqlen matrix of 16-bit numbers, step by step, as PyTorch runs it.
STANDARD_FORWARD = {"matmuls": 2, "softmax": 2, "mask": 2, "dropout": 2.5}  # dropout also writes a byte for each weight
STANDARD_BACKWARD = {
    "matmuls": 4,
    "softmax": 6,  # P * dP is a kernel of its own
    "mask": 4,  # a copy, then the fill
    "dropout": 2.5,
}


def standard_bytes(seqlen: int, head_dim: int, *, backward: bool, mask: bool, dropout: bool) -> int:
    steps = STANDARD_BACKWARD if backward else STANDARD_FORWARD
    trips = steps["matmuls"] + steps["softmax"] + mask * steps["mask"] + dropout * steps["dropout"]
    thin = 8 if backward else 4  # each matmul also touches two seqlen x head_dim matrices
    return int((trips * seqlen + thin * head_dim) * seqlen * HALF)
