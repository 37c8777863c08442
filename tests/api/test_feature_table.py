"""The manual's table of feature against kernel says what the dispatcher does."""

import re
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch

import flashtrio
from flashtrio.api import dispatch, platform
from flashtrio.api.dispatch import Problem

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32, "fp64": torch.float64}
CARDS = {
    "any": [None, (7, 5), (8, 0), (9, 0), (10, 0)],
    "Ampere or later": [(8, 0), (9, 0), (10, 0)],
    "Hopper": [(9, 0)],
}
PLAIN = Problem(torch.device("cuda"), torch.float16, 64, 64)


def features():
    """For each row of the table, what the dispatcher is told when a call uses it."""
    x, heads, cu_seqlens = torch.zeros(1, 16, 1, 64), torch.ones(1), torch.tensor([0, 16], dtype=torch.int32)
    options = {
        "window": (1, 1), "softcap": 1.0, "alibi_slopes": heads, "sinks": heads, "dropout_p": 0.5, "bias": heads,
        "mask": heads > 0, "block_mask": flashtrio.BlockMask.local(16, radius=0, block_size=16), "return_max": True,
        "score_mod": lambda score, b, h, q_idx, kv_idx: score, "mask_mod": lambda b, h, q_idx, kv_idx: q_idx > kv_idx,
    }  # fmt: skip
    assert set(dispatch.FEATURES) == {"varlen", *options}
    calls = {name: partial(flashtrio.attention, x, x, x, **{name: value}) for name, value in options.items()}
    calls["attention_varlen"] = partial(flashtrio.attention_varlen, *x, *x, *x, cu_seqlens, cu_seqlens, 16, 16)
    calls["attention_with_kvcache"] = partial(flashtrio.attention_with_kvcache, x, x, x, 16)
    with mock.patch.object(dispatch, "cached_choice", return_value=dispatch.Choice("portable", False, {})) as chooser:
        for call in calls.values():
            call()
    return {f"`{name}`": told.args[0].features for name, told in zip(calls, chooser.call_args_list, strict=True)}


def column(name):
    manual = (Path(__file__).parents[2] / "docs/library.md").read_text(encoding="utf-8")
    lines = manual.partition("## Which version takes what\n\n")[2].partition("\n\n")[0].splitlines()
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return {row[0]: row[header.index(name)] for row in rows}


def head_dims(text, tried):
    numbers = [int(number) for number in re.findall(r"\d+", text)]
    return list(tried if text == "any" else range(numbers[0], numbers[1] + 1, *numbers[2:]))


@pytest.mark.parametrize("kernel", dispatch.KERNELS)
def test_each_cell(kernel, monkeypatch):
    def runs(card=(9, 0), missing=None, **changes):
        monkeypatch.setattr(platform, "capability", lambda device: card)
        monkeypatch.setattr(platform, "is_hopper", lambda device: card == (9, 0))
        monkeypatch.setattr(platform, "installed", lambda module: missing != "Triton")
        monkeypatch.setattr(platform, "nvrtc_fault", lambda: "no NVRTC" if missing == "NVRTC" else None)
        return not dispatch.unsupported_reasons(kernel, PLAIN._replace(**changes))

    monkeypatch.setattr(platform, "interpreting", lambda: False)
    says, tried = column(kernel), range(1, 600)
    assert [card for card in CARDS["any"] if runs(card)] == CARDS[says.pop("Device")]
    assert [name for name in ("Triton", "NVRTC") if not runs(missing=name)] == re.findall(
        "Triton|NVRTC", says.pop("Needs")
    )
    assert ", ".join(name for name, dtype in DTYPES.items() if runs(dtype=dtype)) == says.pop("dtypes")
    sizes = head_dims(says.pop("Head dim"), tried)
    assert [size for size in tried if runs(head_dim=size, value_dim=size)] == sizes
    value_dims = {"K's": [64], "its own, in that range": sizes, "any": list(tried)}[says.pop("V's head dim")]
    assert [size for size in tried if runs(value_dim=size)] == value_dims

    def cell(names):
        taken = [size for size in sizes if runs(features=names, head_dim=size, value_dim=size)]
        assert taken == sizes[: len(taken)]
        return "yes" if taken == sizes else f"to head dim {taken[-1]}" if taken else "no"

    assert {row: cell(names) for row, names in features().items()} == says
    # `slows_v3` rules out no kernel. It only makes `version=None` prefer v2.
    assert set(Problem._fields) == {"device", "dtype", "head_dim", "value_dim", "features", "slows_v3"}
