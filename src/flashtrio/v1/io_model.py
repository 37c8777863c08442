"""The bytes that move between HBM and the chip for one head, counted from the kernels' loops, for 16-bit inputs.

`density` is the share of blocks that a block mask lists, at least one for each query. There is no other mask.
The count assumes that nothing stays in L2 between passes, which holds when the heads in flight outgrow it.
"""

HALF, FLOAT, LOW_BITS = 2, 4, 1


def _passes(seqlen: int, block_k: int, density: float | None) -> float:
    """How many blocks of keys a query meets, on average. Each takes it on one trip to the chip."""
    return -(-seqlen // block_k) * (1 if density is None else density)


def forward_bytes(seqlen: int, head_dim: int, block_k: int, density: float | None = None) -> int:
    matrix = seqlen * head_dim
    passes = _passes(seqlen, block_k, density)
    running = (matrix + 2 * seqlen) * FLOAT  # O, m and l
    results = matrix * HALF + 3 * seqlen * FLOAT  # O, LSE, m and l
    total = 2 * matrix * HALF + passes * matrix * HALF  # K and V once, Q in each pass
    total += (passes - 1) * 2 * running  # out and back in, between any two passes
    return round(total + results * (1 if density is None else 2))  # a sparse call clears its results first


def backward_bytes(seqlen: int, head_dim: int, block_k: int, density: float | None = None) -> int:
    """This includes O's low bits, which the forward writes only for a backward."""
    matrix = seqlen * head_dim
    passes = _passes(seqlen, block_k, density)
    total: float = matrix * 2 * (HALF + LOW_BITS) + seqlen * FLOAT  # O, dO and the low bits become delta
    total += 4 * matrix * HALF + passes * (2 * matrix * HALF + 3 * seqlen * FLOAT)  # K, V, dK, dV; Q, dO, m, l, delta
    total += (passes - 1) * 2 * matrix * FLOAT  # the running dQ
    return round(total + matrix * HALF * (1 if density is None else 2))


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
