"""The verdicts on decoding's speed."""

import pandas as pd

from experiments import decoding


def verdicts(batch, **times):
    times = dict.fromkeys(decoding.COMPARED, 1.0) | times
    shared = {"batch": batch, "seqlen": 2048, "outcome": "ok", "cache_bytes": 2**20}
    rows = [shared | {"impl": name, "ms": ms, "layer_ms": 1.0} for name, ms in times.items() if ms]
    return decoding.goals(pd.DataFrame(rows)).verdict.tolist()


def test_a_loss_that_rounds_to_a_tie_is_missed():
    assert verdicts(16, cudnn=0.9999) == ["missed", "met"]
    assert verdicts(16) == ["met", "met"]


def test_batch_1_has_a_higher_goal_too():
    assert verdicts(1, cudnn=1.1) == ["met", "missed", "met"]
    assert verdicts(1, cudnn=1.2) == ["met", "met", "met"]


def test_the_dearer_page_size_is_judged():
    assert verdicts(16, **{"pages of 256": 1.06}) == ["met", "missed"]


def test_a_missing_rival_is_no_win():
    assert verdicts(16, cudnn=None) == ["not run", "met"]
