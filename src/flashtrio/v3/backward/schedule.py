"""How the backward divides a call among the SMs. These are rules on sizes alone, and importing them needs no CUDA."""

import math
from typing import NamedTuple

WORK_TILES_WANTED = 4  # For each SM.
# In steps of the main loop: what a work tile costs besides its steps, and what it costs to sum the parts' dK and dV.
TILE_STEPS, SUM_STEPS, SUM_STEPS_PER_TILE = 1.5, 4, 0.02
L2_ELEMENTS = 2**21  # How many elements of Q stay in L2 for a while, with their dO and their sums of dQ.
STEP_WORK = 64 * 128 * 128  # The ring's times are in steps of this many queries x keys x channels.
# How long other SMs take to learn that a work tile has added to its sums, and that it has cleared those of its duty.
ADDED_STEPS, CLEARED_STEPS = 4, 2
# Beyond these mean lengths of a work tile, under a causal mask and without one, a ring costs more time than it saves.
RING_STEPS_CAUSAL, RING_STEPS = 30, 300
PREPARE_STEPS = 0.35 / (64 * 128)  # What one SM of the late preprocess takes for an element of O.
LATE_MARGIN = 2  # It gets this many times the SMs that would just keep it ahead.
LATE_SAVING = 3  # The first preprocess would keep the SMs this many times as long.
LATE_ELEMENTS = 2**22  # Fewer elements of O do not pay for another launch.


def group_splits(group: int, work_tiles: int, kv_heads: int, head_elements: int, sms: int) -> int:
    """A work tile sums dK and dV over a GQA group of query heads. This returns into how many parts a group is split.

    It is split if the SMs would have too few tiles, or if tiles that are out of step would share more than L2 keeps.
    Such tiles share `head_elements` of each query head. If that is little in all `kv_heads` groups together, they can
    all run at once, longest first, and two tiles for each SM are enough to even them out.
    """
    at_once = 0 < kv_heads * group * head_elements <= 4 * L2_ELEMENTS
    tiles_wanted = (1.9 if at_once else WORK_TILES_WANTED) * sms
    divisors = [splits for splits in range(1, group + 1) if group % splits == 0]

    def at_least(wanted: float, choices: list[int]) -> int:
        return next((splits for splits in choices if splits >= wanted), choices[-1])

    # The dK and dV of half a group's splits take the memory that dQ gets afterwards. L2 is not worth more than that.
    for_l2 = at_least(group * head_elements / L2_ELEMENTS, divisors[:-1] or divisors)
    return max(at_least(tiles_wanted / work_tiles, divisors), for_l2)


def blocks_per_part(m_blocks: int, work_tiles: int, sms: int) -> int:
    """If the work tiles are still too few, each head's m_blocks are cut into parts of this many."""
    if work_tiles >= WORK_TILES_WANTED * sms:
        return m_blocks

    def steps(size: int) -> float:
        tiles = work_tiles * -(-m_blocks // size)
        return -(-tiles // sms) * (size + TILE_STEPS) + (size < m_blocks) * (SUM_STEPS + SUM_STEPS_PER_TILE * tiles)

    return min((-(-m_blocks // parts) for parts in range(1, min(m_blocks, sms) + 1)), key=steps)


def spare_heads(group_elements: int) -> int:
    """For the tile scheduler's tail, whose groups have this many elements of Q each and should stay in L2."""
    return 5 if group_elements <= L2_ELEMENTS // 4 else 2


class Work(NamedTuple):
    """A launch's work tiles. cuda/dq_ring.cuh defines a group and the tail."""

    groups: int
    tiles: int  # in a group
    steps: float  # their mean length
    triangle: bool  # Under a causal mask, those lengths run from 0 to twice the mean.
    tail: int
    sms: int


class Ring(NamedTuple):
    """cuda/dq_ring.cuh explains it, and Ring in cuda/step.cuh has these fields."""

    groups: int
    size: int
    lag: int
    tail: int
    pairs_per_group: int
    pairs_per_tile: int


def no_ring(groups: int) -> Ring:
    return Ring(groups, size=0, lag=0, tail=groups, pairs_per_group=0, pairs_per_tile=0)


def may_recycle(varlen: bool, deterministic: bool) -> bool:
    """Whether the sums of dQ may lie in a ring.

    A varlen launch skips its empty slots, which would leave their duties undone. Deterministic work tiles already wait
    for each other, and with the ring's waits as well they lose up to a fifth of their speed.
    """
    return not (varlen or deterministic)


def ring_for(work: Work, pairs: int) -> Ring | None:
    """The smallest ring in which a work tile seldom waits, or None if there should be none. A group has `pairs` pairs.

    The smaller the ring, the more of it stays in L2. With a ring dQ is allocated early, so it has to save as much.
    """
    groups, tiles, steps, triangle, tail, sms = work
    # Times are in mean work tiles, during each of which `sms` more are handed out. A duty comes at the end of its tile.
    if triangle:
        # Only the longer half of the tiles have a duty, so it comes between 1 and 2 after its tile began. Tiles that
        # start together are handed out faster at first. That is worth allowing for only where waits would be long,
        # while a ring for short tiles gains more by fitting L2, even at the price of a few waits.
        slack = min(max(steps - 10, 0) / 20, 1)
        lag, ahead = (math.ceil((time + slack) * sms / tiles) for time in (1, 1.6))
    else:  # A group's last tile ends last, and it was handed out one group after the first.
        lag, ahead = (math.ceil(time * sms / tiles) + 1 for time in (ADDED_STEPS / steps, 1 + CLEARED_STEPS / steps))
    if 2 * (lag + ahead + tail) > groups or steps > (RING_STEPS_CAUSAL if triangle else RING_STEPS):
        return None
    return Ring(groups, lag + ahead, lag, tail, pairs, math.ceil(pairs * (1 + triangle) / tiles))


def late_share(work: Work, elements: int) -> tuple[int, int]:
    """How many groups the late preprocess takes, and on how many SMs. A group's O has this many `elements`.

    The first preprocess takes what the SMs work on until the late one is ahead, which needs enough SMs to stay so.
    Tools such as profilers run the two kernels one after the other, so it never has very few.
    """
    groups = work.groups - math.ceil((2 if work.triangle else 1.5) * work.sms / work.tiles)
    cost, tile = elements * PREPARE_STEPS, work.steps + TILE_STEPS
    sms = math.ceil(work.sms * max(LATE_MARGIN * cost / (LATE_MARGIN * cost + work.tiles * tile), 1 / 16))
    if groups * elements < LATE_ELEMENTS or groups < work.tail or sms > work.sms / 4:
        return 0, 0
    # Work tiles of one length run in waves. What the late SMs miss must not add a wave that costs more than they save.
    missed, free = sms * math.ceil(groups * cost / sms / tile), -(work.groups * work.tiles) % work.sms
    if not work.triangle and missed > free and tile > LATE_SAVING * groups * cost / work.sms:
        return 0, 0
    return groups, sms
