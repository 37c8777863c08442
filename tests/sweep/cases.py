"""The cases that each model type is put through, and the verdict on each."""

import contextlib
import traceback
from unittest import mock

import torch
import transformers

from .configs import RECIPES, tiny_config
from .controls import as_the_manual_says
from .models import LENGTH, build, candidate_inputs, takes, tokens

RIGHT, REFUSED, WRONG, UNCLEAR, NOT_BUILT = "right", "refused", "wrong", "unclear error", "not buildable"
OWN, DOCUMENTED = "keeps its own attention", "differs as the manual says"
DOCUMENTS = [3, 1, 8]  # the last outgrows the window
TOLERANCE = 1e-3  # of the largest value. A wrong mask is off by a tenth or more


class NotApplicable(Exception):
    """Eager attention cannot run this case either."""


def verdicts(kind, when_built):
    """{case: (verdict, detail)}. `when_built` is called once the model has run with eager attention."""
    torch.manual_seed(0)
    try:
        config, eager, inputs = first_that_runs(kind)
    except NotApplicable as reason:
        return {"build": (NOT_BUILT, str(reason))}
    when_built()
    try:
        ours = build(config, "swept")
    except Exception as error:
        return {"build": _verdict_on(error)}

    found = {}
    for name, case in _cases(eager, inputs).items():
        with _spy() as calls:
            try:
                verdict, detail = case(ours, eager)
                found[name] = OWN if verdict == RIGHT and not calls else verdict, detail
            except NotApplicable:
                continue
            except Exception as error:
                found[name] = _verdict_on(error)
    return found


def first_that_runs(kind):
    reasons = []
    for recipe in RECIPES:
        try:
            config = tiny_config(kind, recipe)
            eager = build(config, "eager")
            reason = "no inputs are known for it"
            for inputs in candidate_inputs(eager):
                try:
                    _expected(_outputs, eager, inputs)
                    return config, eager, inputs
                except NotApplicable as error:
                    reason = str(error)
            reasons.append(reason)
        except Exception as error:
            reasons.append(_describe(error))
    raise NotApplicable(reasons[0])


def _cases(model, inputs):
    cases = {"plain": _same(_outputs, inputs)}
    main = next((name for name in ("input_ids", "input_values", "input_features") if name in inputs), None)
    if main is not None and takes(model, "attention_mask"):
        for side in ("left", "right") if main == "input_ids" else ("right",):
            cases[f"{side} padding"] = _same(_outputs, _padded(inputs, main, side))
    if takes(model, "logits_to_keep"):
        cases["logits_to_keep"] = _same(_outputs, inputs | {"logits_to_keep": 3})
    if isinstance(model, transformers.GenerationMixin):
        for cache in ("dynamic", "static"):
            cases[f"{cache} cache"] = _same(_generated, inputs | {"cache_implementation": cache})
        if main == "input_ids":
            padded = _padded(inputs, main, "right" if model.config.is_encoder_decoder else "left")
            cases["static cache, padding"] = _same(_generated, padded | {"cache_implementation": "static"})
    if takes(model, "input_ids") and takes(model, "position_ids") and not takes(model, "decoder_input_ids"):
        bounds = torch.tensor([0, *DOCUMENTS]).cumsum(0).int()
        given = {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": 8, "max_length_k": 8}
        cases["packed"] = _packed({})
        cases["packed, no cache"] = _packed({"use_cache": False})
        cases["packed, mask of ones"] = _packed({"attention_mask": torch.ones(1, LENGTH, dtype=torch.long)})
        cases["packed, cu_seq_lens"] = _packed(given)
    return cases


def _padded(inputs, main, side):
    real = torch.ones(inputs[main].shape[:2], dtype=torch.long)
    count = 3 if main == "input_ids" else real.shape[1] // 3
    real[0, slice(count) if side == "left" else slice(-count, None)] = 0
    return inputs | {"attention_mask": real}


def _same(run, inputs):
    def case(ours, eager):
        expected = _expected(run, eager, inputs)
        got = run(ours, inputs)
        if (gap := _gap(got, expected)) < TOLERANCE:
            return RIGHT, ""
        with contextlib.suppress(NotApplicable):
            with as_the_manual_says(eager._supports_sdpa):
                control = _expected(run, eager, inputs)
            with as_the_manual_says(eager._supports_sdpa, noise=1e-5):
                shaken = _expected(run, eager, inputs)
            # An output that rounding alone changes, such as a ranking of near ties, cannot be compared.
            steady = [at for at, x in enumerate(control) if _gap([shaken[at]], [x]) < 100 * TOLERANCE]
            if len(got) == len(control) and steady and all(_gap([got[at]], [control[at]]) < TOLERANCE for at in steady):
                return DOCUMENTED, ""
        return WRONG, f"off by {gap:.2g} of the largest value"

    return case


def _packed(more):
    ids, positions = tokens()[:1], [torch.arange(length)[None] for length in DOCUMENTS]
    inputs = {"input_ids": ids, "position_ids": torch.cat(positions, 1)} | more

    def each_alone(model):
        pairs = zip(ids.split(DOCUMENTS, 1), positions, strict=True)
        return [torch.cat([_outputs(model, {"input_ids": x, "position_ids": at})[0] for x, at in pairs], 1)]

    def case(ours, eager):
        alone, together = _expected(each_alone, eager), _expected(_outputs, eager, inputs)[:1]
        if alone[0].shape != together[0].shape:
            raise NotApplicable("the model adds tokens of its own, so a packed row has no meaning")
        if (gap := _gap(_outputs(ours, inputs)[:1], alone)) < TOLERANCE:
            return RIGHT, ""
        return WRONG, f"off by {gap:.2g} of the largest value"

    return case


@contextlib.contextmanager
def _spy():
    """A list with the layer of each call of our attention function."""
    calls, attend = [], transformers.AttentionInterface()["swept"]

    def spy(module, *arguments, **options):
        calls.append(module)
        return attend(module, *arguments, **options)

    # Padding takes the route that it takes to v3, which relies on more than a mask does.
    as_for_v3 = mock.patch("flashtrio.compat.transformers._padding._reaches_v3", return_value=True)
    with mock.patch.dict(transformers.AttentionInterface._global_mapping, swept=spy), as_for_v3:
        yield calls


def _outputs(model, inputs):
    """Every float tensor that the model returns, less the padding. The first is the logits, if it has any."""
    torch.manual_seed(0)
    out = model(**{name: x.clone() if isinstance(x, torch.Tensor) else x for name, x in inputs.items()})
    out, real = _floats(out), inputs.get("attention_mask")
    if real is None or real.all():
        return out
    return [x[real.bool()] if x.shape[:2] == real.shape else x for x in out]


def _floats(x):
    if isinstance(x, dict):  # some models return attention's weights unasked, and we have none
        x = [each for name, each in x.items() if not name.endswith("attentions")]
    if isinstance(x, (list, tuple)):
        return [found for each in x for found in _floats(each)]
    return [x] if isinstance(x, torch.Tensor) and x.is_floating_point() and x.numel() else []


def _generated(model, inputs):
    torch.manual_seed(0)
    options = {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True, "do_sample": False}
    return list(model.generate(**inputs, min_new_tokens=3, max_new_tokens=3, num_beams=1, **options).logits)


def _expected(run, *arguments):
    try:
        out = run(*arguments)
    except Exception as error:
        raise NotApplicable(_describe(error)) from error
    if not out or any(x.isnan().any() for x in out):
        raise NotApplicable("eager attention gives no numbers")
    return out


def _gap(got, expected):
    if [x.shape for x in got] != [x.shape for x in expected]:
        return torch.inf
    gaps = []
    for x, right in zip(got, expected, strict=True):
        scale = right.where(right.abs() < 1e30, 0).abs().max().clamp(min=1e-30)
        gaps.append((torch.where(x == right, 0, x - right).abs().max() / scale).nan_to_num(torch.inf).item())
    return max(gaps)


def _verdict_on(error):
    """A refusal is clear if the adapter raises NotImplementedError, and says what to do instead."""
    last = traceback.extract_tb(error.__traceback__)[-1]
    clear = isinstance(error, NotImplementedError) and "flashtrio" in last.filename and ": " in str(error)
    return (REFUSED, str(error)) if clear else (UNCLEAR, f"{_describe(error)} ({last.filename}:{last.lineno})")


def _describe(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"
