"""These two methods give up exact attention for linear time. Each is checked against itself in float64."""

import functools

import torch
from torch import Tensor
from torch.nn.functional import elu

from flashtrio.reference import standard_attention


@functools.lru_cache(maxsize=2)
def _projections(seqlen: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """The first paper compresses to an eighth of the length, or to 256 if that is less."""
    drawn = torch.randn(2, min(seqlen // 8, 256), seqlen, generator=torch.Generator().manual_seed(0))
    return (drawn * seqlen**-0.5).half().to(device, dtype)


def linformer(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, dropout_p: float = 0.0, **_: object
) -> Tensor:
    """Linformer (Wang et al., 2020) is standard attention over keys and values that two matrices have shortened.

    The matrices are fixed here. A model would also compute their gradients. `mask` is a padding mask, of shape
    (batch, 1, 1, seqlen), and a padded key adds nothing to the shortened ones.
    """
    if mask is not None:
        k, v = (x * mask.view(len(mask), -1, 1, 1) for x in (k, v))
    pairs = zip(_projections(k.shape[1], k.device, k.dtype), (k, v), strict=True)
    k, v = (torch.bmm(matrix.expand(len(x), -1, -1), x.flatten(2)).unflatten(2, x.shape[2:]) for matrix, x in pairs)
    out = standard_attention(q, k, v, dropout_p=dropout_p)
    assert isinstance(out, Tensor)
    return out


def linear_attention(q: Tensor, k: Tensor, v: Tensor, **_: object) -> Tensor:
    """Linear attention (Katharopoulos et al., 2020) has f(q) . f(k) for exp(q . k), so the keys are summed only once.

    Means stand for the sums, which would overflow float16.
    """
    q, k = (elu(x).add(1).transpose(1, 2) for x in (q, k))
    summary = k.mT @ v.transpose(1, 2) / k.shape[2]
    total = k.mean(2, keepdim=True)
    return (q @ summary / (q @ total.mT)).transpose(1, 2)
