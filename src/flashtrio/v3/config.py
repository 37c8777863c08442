"""What a kernel is compiled with besides plain attention, and the struct Changes that carries its numbers."""

import struct
from typing import NamedTuple

from torch import Tensor

from ..params import Scoring

CHANGES = struct.Struct("<QQQ II ff I4x")


class Features(NamedTuple):
    """Each is a constant in the CUDA source."""

    packed: bool = False
    window: bool = False
    softcap: bool = False
    alibi: bool = False
    dropout: bool = False
    sinks: bool = False  # only the forward meets them

    @property
    def reweighs(self) -> bool:
        """Whether the weights that the backward needs for dV are not those that it needs for dS."""
        return self.softcap or self.dropout


PLAIN = Features()


def features_of(scoring: Scoring, sinks: bool) -> Features:
    return Features(
        scoring.sequences is not None, scoring.window is not None, scoring.softcap is not None,
        scoring.slopes is not None, scoring.seed is not None, sinks and scoring.sinks is not None,
    )  # fmt: skip


def unit_of(scoring: Scoring) -> float:
    """What takes a kernel's scores to natural units."""
    return scoring.softcap or scoring.scale


def address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


def packed_changes(scoring: Scoring) -> bytes:
    slopes, sequences, unit = scoring.slopes, scoring.sequences, unit_of(scoring)
    if slopes is None and scoring.sinks is None and scoring.seed is None and scoring.softcap is None:
        return b""  # struct fills it up with zeros
    slope_stride = slopes.shape[1] if slopes is not None and len(slopes) > 1 else 0
    last_batch = 0 if sequences is None else max(len(sequences.cu_seqlens_q) - 2, 0)
    addresses = address(slopes), address(scoring.sinks), address(scoring.seed)
    return CHANGES.pack(*addresses, slope_stride, last_batch, scoring.scale / unit, 1 / unit, scoring.drop_below)
