"""Drawing cases over kernel variants. A case is plain data, so `random_run.run` replays its printed form."""

import itertools
import math
import random
from typing import NamedTuple

V3_FEATURES = ("causal", "window", "softcap", "alibi", "sinks", "dropout", "packed", "deterministic", "through_lse")
UNPACKED_ONLY = ("mask", "bias", "block_mask")
FEATURES = (*V3_FEATURES, *UNPACKED_ONLY)
HALVES = ("float16", "bfloat16")
V3_DIMS = (*((size, size) for size in (32, 64, 72, 80, 96, 128, 160, 192, 256, 512)), (192, 128), (128, 64))
V2_DIMS = (
    *((size, size) for size in (1, 3, 8, 16, 31, 40, 59, 64, 96, 111, 128, 160, 256, 320, 512)),
    *((192, 128), (32, 64), (64, 16), (48, 5), (512, 256)),
)

EDGES = (16, 32, 64, 80, 96, 128, 160, 192, 256, 384)  # of every table's tiles, and their multiples
LENGTHS = (0, 1, 1, 2, 5, 40, 100, 300, *(edge + step for edge in EDGES for step in (-1, 0, 1)))
LONG = (769, 1024, 1537, 1663)  # v3 changes its tiles past 768 and 1,536 keys
SIDES = (0, 1, 7, 31, 63, 64, 65, 127, 128, 200)
HEADS = ((1, 1), (2, 2), (3, 3), (2, 1), (4, 2), (3, 1), (6, 2))
# (the axes from slowest to fastest, spare channels, storage offset)
LAYOUTS = (
    *(("bshd", 0, 0), ("bshd", 0, 0), ("bhsd", 0, 0), ("sbhd", 0, 0), ("bshd", 16, 0), ("bhsd", 8, 8)),
    *(("bshd", 0, 1), ("bhsd", 3, 0), ("bshd", 1, 2), ("bdhs", 0, 0)),
)
BROADCASTS = ("bhqk", "bhqk", "hqk", "bqk", "qk", "bk", "hk", "bq")  # the axes that are not 1


class Variant(NamedTuple):
    version: int | str
    dtype: str
    head_dim: int
    value_dim: int
    features: tuple[str, ...]

    def __str__(self):
        return "-".join(map(str, (*self[:4], *self.features)))


class Case(NamedTuple):
    variant: Variant
    seed: int  # of the tensors' values
    queries: tuple[int, ...]  # the length of each sequence
    keys: tuple[int, ...]
    heads: tuple[int, int]  # of q, and of k and v
    layouts: tuple[tuple[str, int, int], ...]  # of q, k and v
    scale: float | None  # times the default
    settings: dict  # for each feature that has one


def pairs_of(features):
    return {pair for pair in itertools.combinations(features, 2) if pair == possible(pair)}


def possible(features):
    return tuple(name for name in features if name not in UNPACKED_ONLY or "packed" not in features)


def _covering(version, shapes, names):
    """For each (dtype, head dims), the best of some random sets of features by how many new pairs it has."""
    rng, missing, variants = random.Random(version), pairs_of(names), []
    for dtype, dims in shapes:
        tried = [possible([name for name in names if rng.random() < 0.4]) for _ in range(4)]
        features = max(tried, key=lambda each: len(pairs_of(each) & missing))
        missing -= pairs_of(features)
        variants.append(Variant(version, dtype, *dims, features))
    return variants


V3_VARIANTS = _covering(3, itertools.product(2 * HALVES, V3_DIMS), V3_FEATURES)
V2_VARIANTS = _covering(2, zip(itertools.cycle(("float32", *HALVES)), V2_DIMS), FEATURES)
CASES_EACH = 34


def cases_of(variant):
    rng = random.Random(str(variant))
    return [enlarged(draw(variant, rng.choice, habit_of(variant), LENGTHS)) for _ in range(CASES_EACH)]


def enlarged(case):
    """With more heads, and copies of its shortest sequences, so that no result is just a few numbers.

    The rule compares the largest of our rounding errors with the largest of standard attention's. Among a few, luck
    decides that. Sinks and narrow heads give the fewest, and in float32 the rule's one rounding is little help.
    The factors are odd, which leaves each stride as divisible by 16 as it was.
    """
    variant, queries, keys = case.variant, [], []
    sinks, narrow = "sinks" in variant.features, variant.value_dim <= 16
    least = 64 if variant.dtype == "float32" and (sinks or narrow) else 24 if sinks else 16
    heads = tuple(count * (math.ceil(least / case.heads[0]) | 1) for count in case.heads)
    for rows, cols in zip(case.queries, case.keys, strict=True):
        copies = min(16 // rows, 512 // cols) | 1 if rows and cols else 1
        queries += [rows] * copies
        keys += [cols] * copies
    return case._replace(queries=tuple(queries), keys=tuple(keys), heads=heads)


def habit_of(variant):
    """Triton compiles anew for each alignment, and for strides of 1 or a multiple of 16. So a variant of v2 makes the
    choices that decide those in the same way each time."""
    return random.Random(f"habit {variant}").choice if variant.version == 2 else None


def draw(variant, pick, habit, lengths):
    """`pick` and `habit` each choose one item of a sequence. Without a habit, `pick` makes all the choices."""
    features, usual = variant.features, habit or pick
    heads, layouts = usual(HEADS), tuple(usual(LAYOUTS) for _ in "qkv")
    scale = usual((None, None, None, None, 2.0, 0.5, -1.0))
    settings = {
        "mask": usual(BROADCASTS),
        "bias": (usual(BROADCASTS), usual((variant.dtype, "float32"))),
        "block_mask": (usual(("qk", "hqk", "bhqk")), usual((16, 64, 128))),
        "alibi": usual(("h", "bh")),
        "softcap": pick((1.5, 5.0, 30.0)),
        "dropout": usual((0.1, 0.25, 0.5)),
    }
    counts = (0, *(1, 2, 2, 3) * 8)
    if habit and (variant.head_dim % 16 or variant.value_dim % 16 or set(features) & set(UNPACKED_ONLY)):
        # Here the sizes, too, decide which strides are 1 or a multiple of 16.
        whole, counts = habit((False, False, False, True)), (2, 3)
        lengths = [n for n in lengths if (n % 16 == 0 if whole else n % 2 and n > 1)]
    queries, keys = _lengths(features, pick, lengths, LONG if variant.version == 3 else (), pick(counts))
    if "window" in features:
        settings["window"] = _window(features, pick, max(queries, default=0), max(keys, default=0))
    settings = {name: setting for name, setting in settings.items() if name in features}
    return Case(variant, pick(range(1000)), queries, keys, heads, layouts, scale, settings)


def _lengths(features, pick, lengths, long, count):
    if "packed" in features:
        queries = tuple(pick((*lengths, 0, 0, 0)) for _ in range(count + pick((0, 3))))
        return queries, queries if pick((True, False)) else tuple(pick((*lengths, 0, 0, 0)) for _ in queries)
    queries = pick(lengths)
    keys = queries if pick((False, False, True)) else pick((*lengths, *long))
    return (queries,) * count, (keys + (keys == 1 and "window" in features),) * count


def _window(features, pick, queries, keys):
    """One that hides something, or else the kernel without a window would run."""
    lefts = [side for side in SIDES if side < keys - 1] or [0]
    rights = [side for side in SIDES if 0 < side < queries - 1]
    if rights and "causal" not in features and pick((False, False, False, True)):
        return None, pick(rights)
    return pick(lefts), pick((None, *SIDES))
