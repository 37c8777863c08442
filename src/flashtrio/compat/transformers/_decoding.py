"""A decoding step's shortest ways to its kernel. The host is the limit there, and each layer repeats the one before.

Tensors are (batch, heads, seqlen, head_dim). Both functions return None if the call has to go the ordinary way.
"""

from torch import Tensor

from ...api.decoder import decoder_for
from ...params import Version, Window
from ._lazy import LazyMask

# A layer's dropout, scale, version, softcap, sliding window and `deterministic`, as it gives them.
Settings = tuple[float, float | None, Version | None, float | None, int | Window | None, bool]


def decode(
    keeper: LazyMask | None, settings: Settings, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None,
    window: Window | None, causal: bool,
) -> Tensor | None:  # fmt: skip
    """Runs the plan of an earlier step, and leaves its decoder with `keeper` for this step's other layers."""
    dropout, scale, version, softcap, _, deterministic = settings
    options = causal, scale, softcap, dropout, deterministic, False, False, version
    decoder = decoder_for(query, key, value, mask, window, options)
    out = None if decoder is None else decoder(query, key, value)
    if decoder is not None and out is not None and keeper is not None:
        keeper.decoder = settings, decoder
    return out


def decode_again(keeper: LazyMask, settings: Settings, query: Tensor, key: Tensor, value: Tensor) -> Tensor | None:
    """Runs the decoder that an earlier layer left, unless the model has since read the mask and may have changed it."""
    kept = keeper.decoder
    return kept[1](query, key, value) if kept and kept[0] == settings and keeper.contents.values is None else None
