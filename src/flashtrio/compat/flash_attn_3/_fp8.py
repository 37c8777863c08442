"""e4m3 inputs that the FP8 kernel cannot take run in bfloat16, which holds every one of their values."""

import torch
from torch import Tensor

from ...api.checks import check_device, check_dtype
from ...api.platform import hopper_fault
from ...v3.fp8.config import WIDTHS
from .._arguments import check_axes
from .._tokens import places_of
from ._sequences import Side

E4M3 = torch.float8_e4m3fn
Descales = tuple[Tensor | None, Tensor | None, Tensor | None]
NAMES = ("q_descale", "k_descale", "v_descale")
NO_GRADIENT = "attention on torch.float8_e4m3fn inputs has no gradient. Train in float16 or bfloat16"


def has_kernel(q: Tensor, v: Tensor) -> bool:
    return q.shape[-1] == v.shape[-1] <= WIDTHS[-1] and not hopper_fault(q.device)


def check(q: Tensor, k: Tensor, v: Tensor, batch: int, descales: Descales) -> None:
    given = [(name, x) for name, x in zip(NAMES, descales, strict=True) if x is not None]
    if q.dtype != E4M3:  # FA3 then ignores the descales, and servers pass them whatever the dtype
        for name, x in (("k", k), ("v", v)):
            if x.dtype == E4M3:
                raise TypeError(f"{name} must have q's dtype, {q.dtype}, got {x.dtype}")
        return
    check_dtype("beside an e4m3 q, k", k.dtype, (E4M3,))
    check_dtype("beside an e4m3 q, v", v.dtype, (E4M3,))
    if k.shape[-2] == 0 or q.shape[-2] % k.shape[-2]:
        raise ValueError(f"k's number of heads must divide q's {q.shape[-2]}, got {k.shape[-2]}")
    for name, x in given:
        check_axes(name, x, batch, k.shape[-2])
        check_dtype(name, x.dtype, (torch.float32,))
        check_device(name, x, q)


def widened(
    q: Tensor, k: Tensor, v: Tensor, queries: Side, descales: Descales
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """q, k and v in bfloat16, and what to multiply the output by. q takes k's descale too, so k and v stay exact."""
    places = None if queries.bounds is None else places_of(queries.bounds, q.shape[0])

    def by_query(descale: Tensor) -> Tensor:
        by_head = descale.repeat_interleave(q.shape[-2] // k.shape[-2], 1)[..., None]
        return by_head[:, None] if places is None else places.spread(by_head)

    scaled = q.float()
    for descale in descales[:2]:
        scaled = scaled if descale is None else scaled * by_query(descale)
    return scaled.bfloat16(), k.bfloat16(), v.bfloat16(), None if descales[2] is None else by_query(descales[2])
