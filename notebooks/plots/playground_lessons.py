"""A lesson is a thing to try: a setting, one change to it, and the point of the papers that the change shows."""

from dataclasses import replace
from typing import Any, NamedTuple

from experiments.v2.tile_model import Setting


class Lesson(NamedTuple):
    start: Setting
    action: str
    change: dict[str, Any]
    point: str

    @property
    def end(self) -> Setting:
        return replace(self.start, **self.change)


LESSONS = {
    "Small tiles save nothing": Lesson(
        Setting(seqlen=2048, block_q=64, block_k=32),
        "Raise the keys in a tile from 32 to 256.",
        {"block_k": 256},
        "v1 passes over Q and O once for each block of keys, so with small blocks it moves more than standard "
        "attention. Each doubling halves the passes (first paper, Figure 2).",
    ),
    "SRAM buys traffic": Lesson(
        Setting(seqlen=2048, sram_kb=64, by_rule=True),
        "Raise the SRAM from 64 to 256 KB.",
        {"sram_kb": 256},
        "The paper's rule widens the tiles with M, so v1's traffic falls as 1 / M, and standard attention's stays "
        "(Theorem 2). Both still grow as N²: only the memory that is held becomes linear.",
    ),
    "Wide heads cost twice": Lesson(
        Setting(seqlen=2048, by_rule=True),
        "Raise the head dim from 64 to 128.",
        {"head_dim": 128},
        "Each pass moves twice the bytes, and half as many keys fit, so there are twice the passes. That is the d² in "
        "Theorem 2's N²d² / M. Standard attention hardly notices.",
    ),
    "Swap the loops": Lesson(
        Setting(seqlen=2048, block_q=64, block_k=64),
        "Raise the queries in a tile from 64 to 256.",
        {"block_q": 256},
        "v2's traffic falls, and v1's stays. v2 keeps O on chip, and reads K and V again for each block of queries. "
        "Those blocks are also its programs, so taller tiles leave fewer to spread over the SMs (second paper).",
    ),
    "A mask costs or saves": Lesson(
        Setting(seqlen=4096),
        "Set the mask to causal.",
        {"mask": "causal"},
        "Standard attention computes every score, and makes two more trips to hide some. v1 and v2 skip the tiles "
        "above the diagonal. They compute those on it whole, so the gain stays below 2x (second paper).",
    ),
    "Sparsity bends the curve": Lesson(
        Setting(seqlen=16384),
        "Set the mask to butterfly.",
        {"mask": "butterfly"},
        "Traffic and FLOPs shrink with the share of tiles visited (Proposition 4), and that share falls with length. "
        "On the roofline v1 hardly moves: it does less work, at the same rate.",
    ),
    "A faster card is harder to feed": Lesson(
        Setting(seqlen=4096, head_dim=32, block_q=32, block_k=512, sram_kb=192, card="A100"),
        "Change the card to the H100.",
        {"card": "H100"},
        "Its tensor cores gained more than its HBM, so the ridge moves right. Tiles that were wide enough for v1 on an "
        "A100 leave it waiting for HBM again.",
    ),
}
