"""A seeded sample of the sweep over transformers' model types, and proof that the sweep notices a fault."""

import random

import pytest
from support.tiny_models import MARKS

from flashtrio.compat.transformers import register

pytestmark = MARKS


def test_a_sample_of_model_types_is_right_or_refused(monkeypatch):
    from sweep.cases import RIGHT, UNCLEAR, WRONG, verdicts
    from transformers import CONFIG_MAPPING

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    register("swept", version="portable")
    kinds = random.Random(0).sample(sorted(CONFIG_MAPPING.keys()), 6)
    found = {(kind, case): each for kind in kinds for case, each in verdicts(kind, lambda: None).items()}
    assert {case: each for case, each in found.items() if each[0] in (WRONG, UNCLEAR)} == {}
    assert (RIGHT, "") in found.values()


def fail(*arguments):
    raise KeyError("swept")


@pytest.mark.parametrize(
    ("part", "fault", "cases", "verdict"),
    [
        ("_packing.may_restart", lambda *_: False, {"packed", "packed, mask of ones"}, "wrong"),
        ("_packing.given_sequences", fail, {"packed, cu_seq_lens"}, "unclear error"),
        ("_masks._real_keys", lambda *_: None, {"left padding"}, "wrong"),
    ],
)
def test_the_sweep_notices_a_fault(part, fault, cases, verdict, monkeypatch):
    from sweep.cases import verdicts

    register("swept", version="portable")
    monkeypatch.setattr(f"flashtrio.compat.transformers.{part}", fault)
    found = {case: got for case, (got, _) in verdicts("llama", lambda: None).items() if got != "right"}
    assert found == dict.fromkeys(cases, verdict)
