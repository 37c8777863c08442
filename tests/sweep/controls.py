"""Eager attention as the manual describes ours. It tells, by a rule and not by a model's name, why a result differs."""

from unittest import mock

import torch
import transformers


def as_the_manual_says(supports_sdpa, noise=0.0):
    """The three differences from eager attention that docs/transformers.md lists.

    A boolean mask hides keys, where eager attention adds it to the scores. A layer that has no mask applies its own
    window, and its own `is_causal` if SDPA would. A query that sees no key gives 0.
    `noise` stands in for another order of rounding.
    """

    def get_interface(interface, name, eager):
        def attend(module, query, key, value, attention_mask=None, **options):
            mask, window = attention_mask, options.get("sliding_window")
            if mask is None and window is not None and query.shape[2] == key.shape[2]:
                left, right = window if isinstance(window, tuple) else (window - 1, window - 1)
                mask = torch.ones(1, 1, query.shape[2], key.shape[2], dtype=torch.bool).triu(-left).tril(right)
            if attention_mask is None and supports_sdpa and options.get("is_causal", getattr(module, "is_causal", 0)):
                earlier = torch.ones(1, 1, query.shape[2], key.shape[2], dtype=torch.bool)
                earlier = earlier.tril(key.shape[2] - query.shape[2])
                mask = earlier if mask is None else mask & earlier
            if mask is not None and mask.dtype == torch.bool:
                mask = torch.where(mask, 0, torch.finfo(query.dtype).min)
            out, weights = eager(module, query, key, value, mask, **options)
            if mask is not None:
                out = out.masked_fill((mask < -1e30).all(3, keepdim=True).transpose(1, 2), 0)
            return out * (1 + noise * torch.randn(out.shape, generator=torch.Generator())), weights

        return attend

    return mock.patch.object(transformers.AttentionInterface, "get_interface", get_interface)
