"""A ListOps example is a nested expression such as [MAX 2 9 [MIN 4 7 ] 0 ], whose value is one digit.

The rules are those of lra_benchmarks/data/listops.py in google-research/long-range-arena. Here a whole forest grows one
level at a time. A level is an array of its nodes' argument counts, 0 for a digit, and siblings are neighbours.
"""

from typing import NamedTuple

import numpy as np

VOCABULARY = ("<pad>", *"0123456789", "[MIN", "[MAX", "[MED", "[SM", "]")
ZERO, MIN, CLOSE = (VOCABULARY.index(word) for word in ("0", "[MIN", "]"))
MAX_DEPTH = 10
MAX_ARGUMENTS = 10
OPERATOR_CHANCE = 0.25
LENGTHS = range(501, 2000)
TREES_AT_ONCE = 512  # The arrays of this many trees stay in the CPU's cache.


class Examples(NamedTuple):
    tokens: np.ndarray  # (count, width), indices into VOCABULARY
    answers: np.ndarray  # (count,)


def generate(count: int, width: int, rng: np.random.Generator, lengths: range = LENGTHS) -> Examples:
    """Return random expressions whose lengths are in `lengths`, padded to `width` tokens."""
    if max(lengths) > width:
        raise ValueError(f"expressions of up to {max(lengths)} tokens do not fit a width of {width}")
    parts: list[Examples] = []
    while sum(len(part.answers) for part in parts) < count:
        parts.append(_write(_grow(rng, lengths), width, rng))
    return Examples(*(np.concatenate(arrays)[:count] for arrays in zip(*parts, strict=True)))


def guesses(train: Examples, held_out: Examples) -> dict[str, float]:
    """Return the held-out accuracy of two guesses that need no model.

    One is the commonest answer in training, and the other the commonest for the same outermost operator.
    """
    counts = np.zeros((len(VOCABULARY), 10), dtype=int)
    np.add.at(counts, (train.tokens[:, 0], train.answers), 1)
    return {
        "commonest": float(np.mean(held_out.answers == counts.sum(0).argmax())),
        "by_operator": float(np.mean(held_out.answers == counts.argmax(1)[held_out.tokens[:, 0]])),
    }


def _grow(rng: np.random.Generator, lengths: range) -> list[np.ndarray]:
    """Grow random trees, and return the levels of those whose length is in `lengths`.

    A lone digit is always too short, so every root is an operator.
    """
    levels = []
    length = np.zeros(TREES_AT_ONCE, dtype=int)
    tree = np.arange(TREES_AT_ONCE)  # This says which tree each node belongs to.
    for chance in (1, *[OPERATOR_CHANCE] * (MAX_DEPTH - 2), 0):
        operators = np.flatnonzero(rng.random(len(tree)) < chance)
        arity = np.zeros_like(tree)
        arity[operators] = rng.integers(2, MAX_ARGUMENTS + 1, len(operators))
        levels.append((arity, tree))
        length += np.bincount(tree, minlength=TREES_AT_ONCE) + np.bincount(tree[operators], minlength=TREES_AT_ONCE)
        tree = tree[operators].repeat(arity[operators])
    wanted = np.isin(length, lengths)
    return [arity[wanted[tree]] for arity, tree in levels]


def _write(levels: list[np.ndarray], width: int, rng: np.random.Generator) -> Examples:
    # Going up from the leaves, find each node's symbol, value and size in tokens.
    nodes = []
    value = size = np.zeros(0, dtype=int)
    for arity in reversed(levels):
        operators = np.flatnonzero(arity)
        counts = arity[operators]
        kinds = rng.integers(4, size=len(operators))
        first = counts.cumsum() - counts
        results = _apply(kinds, value, first, counts)
        before = np.append(0, size.cumsum())
        # An offset is the distance of an argument from its operator.
        offsets = 1 + before[:-1] - before[first].repeat(counts)

        value = rng.integers(10, size=len(arity))
        size = np.ones_like(arity)
        symbol = ZERO + value
        symbol[operators] = MIN + kinds
        value[operators] = results
        size[operators] = 2 + before[first + counts] - before[first]
        nodes.append((symbol, size, operators, counts, offsets))

    # Going down from the roots, find each node's place in the text.
    tokens = np.zeros(len(value) * width, dtype=np.uint8)
    place = np.arange(len(value)) * width
    for symbol, size, operators, counts, offsets in reversed(nodes):
        tokens[place] = symbol
        tokens[place[operators] + size[operators] - 1] = CLOSE
        place = place[operators].repeat(counts) + offsets
    return Examples(tokens.reshape(-1, width), value)


def _apply(kinds: np.ndarray, arguments: np.ndarray, first: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return each operator's result on its run of arguments. MED rounds down, and SM is the sum modulo 10."""
    run = 10 * np.arange(len(counts), dtype=np.int32).repeat(counts)
    ordered = np.sort(run + arguments.astype(np.int32)) - run
    median = (ordered[first + (counts - 1) // 2] + ordered[first + counts // 2]) // 2
    return np.choose(kinds, [ordered[first], ordered[first + counts - 1], median, np.add.reduceat(ordered, first) % 10])
