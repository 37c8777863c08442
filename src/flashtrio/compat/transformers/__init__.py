"""Hugging Face transformers: after `register()`, models take `attn_implementation="trio"`."""

import functools
import re

from ...api import dispatch, fp8_checks, platform
from ...params import Fp8, Version

__all__ = ["register"]


def register(name: str = "trio", *, version: Version | None = None, fp8: Fp8 = False) -> None:
    """Make `attn_implementation=name` run `flashtrio.attention`, for the rest of this process.

    Args:
        name: letters, digits, "_" and "-". Registering it again changes its version, in existing models too.
        version: 1, 2, 3 or "portable" for that one alone, None for the fastest that can run each call.
        fp8: True or "int8", as for `attention`. Calls with few queries, a mask, a bias or dropout stay in 16 bits.

    Raises:
        ImportError: without transformers 5.17 or later.
        TypeError, ValueError: for an unknown version or mode, or a name that transformers would mistake for another.
    """
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, got {type(name).__name__}")
    if not re.fullmatch(r"[\w-]+", name):
        raise ValueError(f"name must consist of letters, digits, '_' and '-', got {name!r}")
    if word := re.search("flash|sdpa|eager|flex_attention|paged", name):
        raise ValueError(f"name cannot contain {word[0]!r}: transformers would take {name!r} for one of its own")
    dispatch.check_version(version)
    fp8_checks.check_mode(fp8)
    if fp8:
        fp8_checks.check_version(version)
    if not platform.installed("transformers"):
        raise ImportError("register needs the transformers package: pip install 'transformers>=5.17'")

    import transformers
    from packaging import version as versions  # transformers depends on it.

    if versions.parse(transformers.__version__).release < (5, 17):
        raise ImportError(f"register needs transformers 5.17 or later, and found {transformers.__version__}")

    from ._construction import prepare_models
    from ._layer import attend
    from ._masks import make_mask

    taken = transformers.AttentionInterface().get(name)
    if taken is not None and getattr(taken, "func", None) is not attend:
        raise ValueError(f"{name!r} already names another attention function in transformers: choose another name")
    transformers.AttentionInterface.register(name, functools.partial(attend, version=version, fp8=fp8))
    # Without a mask function, models drop their padding.
    transformers.AttentionMaskInterface.register(name, functools.partial(make_mask, version=version))
    prepare_models(name, version)
