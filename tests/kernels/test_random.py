"""Random shapes, strides and sets of features.

To replay a failure, call the `run(Case(...))` that it prints, with the names of random_cases.py and random_run.py.
"""

import hypothesis
import pytest
from hypothesis import strategies
from support import random_cases as cases
from support.backends import GPU, PORTABLE, V2, V3, needs_gpu, needs_hopper, runs_triton
from support.random_run import failures, run

from flashtrio.reference import standard_attention

VARIANTS = {3: cases.V3_VARIANTS, 2: cases.V2_VARIANTS}
EXAMPLES = {"portable": 200, 2: 50, 3: 100} if GPU else {"portable": 40, 2: 5, 3: 10}
LONGEST = {"portable": 65, 2: 65, 3: 129}  # without a GPU


@strategies.composite
def some_case(draw, version):
    """Where each variant must be compiled, only those with the most features are drawn.

    The interpreter is too slow for float32's small tiles, and it runs bfloat16 as float32.
    """

    def pick(items):
        return draw(strategies.sampled_from(items[::-1]))  # hypothesis favours the first, and those are the empty cases

    lengths = [length for length in cases.LENGTHS if GPU or length <= LONGEST[version]]
    if version == 3 or (version == 2 and GPU):
        variant = pick(sorted(VARIANTS[version], key=lambda each: -len(each.features))[: 2 if GPU else 1])
        return cases.draw(variant, pick, cases.habit_of(variant), lengths)
    features = cases.possible([name for name in cases.FEATURES if pick((True, False))])
    dtype = "float16" if version == 2 else pick(("float32", *cases.HALVES))
    dims = pick([dims for dims in cases.V2_DIMS if GPU or dims[0] <= 128])
    return cases.draw(cases.Variant(version, dtype, *dims, features), pick, None, lengths)


@pytest.mark.parametrize("version", [PORTABLE, V2, V3])
def test_drawn_cases(version):
    @hypothesis.settings(
        max_examples=EXAMPLES[version], derandomize=True, database=None, deadline=None,
        phases=[hypothesis.Phase.generate], suppress_health_check=list(hypothesis.HealthCheck),
    )  # fmt: skip
    @hypothesis.given(some_case(version))
    def holds(case):
        if GPU or version == "portable":  # the interpreter and the model of Hopper have no time for more heads
            case = cases.enlarged(case)
        hypothesis.note(f"run({case!r})")
        run(case)

    holds()


@needs_gpu
@pytest.mark.parametrize(
    "variant",
    [
        *(pytest.param(variant, marks=runs_triton) for variant in cases.V2_VARIANTS),
        *(pytest.param(variant, marks=needs_hopper) for variant in cases.V3_VARIANTS),
    ],
    ids=str,
)
def test_many_cases_of_each_variant(variant):
    if found := failures(cases.cases_of(variant)):
        pytest.fail("\n".join([f"{len(found)} of {cases.CASES_EACH} cases fail:", *found]), pytrace=False)


def test_the_variants_hold_every_pair_of_features_and_2000_cases():
    for version, features in ((3, cases.V3_FEATURES), (2, cases.FEATURES)):
        assert set().union(*(cases.pairs_of(each.features) for each in VARIANTS[version])) == cases.pairs_of(features)
    drawn = {repr(case) for variant in (*VARIANTS[2], *VARIANTS[3]) for case in cases.cases_of(variant)}
    assert len(drawn) >= 2000


def test_every_failure_is_reported_in_a_form_that_replays(monkeypatch):
    variant = cases.Variant("portable", "float16", 8, 8, ("causal",))
    wrong = [case for case in cases.cases_of(variant) if 0 < sum(case.queries) < 300 and 5 < sum(case.keys) < 300][:2]
    monkeypatch.setattr(
        "support.checks.standard_attention", lambda *qkv, causal, **rest: standard_attention(*qkv, **rest)
    )
    found = failures(wrong)
    assert [eval(text.splitlines()[1], vars(cases) | {"run": lambda case: case}) for text in found] == wrong
    assert len(found) == 2
    assert all("error" in text and "allowed" in text for text in found)
