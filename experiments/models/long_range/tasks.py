"""These are the shapes of the tasks.

The first five are those of LRA/code/lra_config.py in mlpen/Nystromformer, whose runner rounds lengths up to a power of
two. It has no Path-X or Path-256. They take Pathfinder's model, as in the paper, and the batch sizes of
lra_benchmarks/image/configs/pathfinder128 and pathfinder256 in google-research/long-range-arena.
"""

from typing import NamedTuple

# Every task uses a model of this size.
LAYERS = 2
HEADS = 2
HEAD_DIM = 32
HIDDEN = 128
DROPOUT = 0.1


class Task(NamedTuple):
    seqlen: int
    batch: int
    vocabulary: int
    classes: int
    documents: int = 1  # An example's documents pass through the encoder one after the other.


ARENA = {
    "ListOps": Task(seqlen=2048, batch=32, vocabulary=32, classes=10),
    "Text": Task(seqlen=4096, batch=32, vocabulary=512, classes=2),
    "Retrieval": Task(seqlen=4096, batch=32, vocabulary=512, classes=2, documents=2),
    "Image": Task(seqlen=1024, batch=256, vocabulary=512, classes=10),
    "Pathfinder": Task(seqlen=1024, batch=256, vocabulary=512, classes=2),
}
PATHS = {
    "Path-X": ARENA["Pathfinder"]._replace(seqlen=128**2, batch=64),
    "Path-256": ARENA["Pathfinder"]._replace(seqlen=256**2, batch=32),
}
TASKS = ARENA | PATHS
