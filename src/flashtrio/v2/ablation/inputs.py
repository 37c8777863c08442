"""What the study's kernels take. They have no edges: lengths are whole numbers of blocks."""

from torch import Tensor


def check_inputs(q: Tensor, k: Tensor, v: Tensor, block_q: int, block_k: int) -> None:
    if q.ndim != 4 or k.ndim != 4 or k.shape != v.shape or (q.shape[0], *q.shape[2:]) != (k.shape[0], *k.shape[2:]):
        shapes = ", ".join(str(tuple(x.shape)) for x in (q, k, v))
        raise ValueError(f"q, k and v must be (batch, seqlen, heads, head_dim) and differ only in q's seqlen: {shapes}")
    if len({(x.dtype, x.device) for x in (q, k, v)}) > 1:
        raise ValueError("q, k and v must have one dtype and one device")
    if not q.numel() or not k.numel() or q.shape[1] % block_q or k.shape[1] % block_k:
        raise ValueError(
            f"this kernel takes whole blocks of {block_q} queries and {block_k} keys, at least one of each, "
            f"but q is {tuple(q.shape)} and k is {tuple(k.shape)}"
        )
