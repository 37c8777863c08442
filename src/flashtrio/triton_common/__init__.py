"""The building blocks that the Triton kernels of v1, v2 and decoding share.

In all of them `row` is the index of a tile's first query and `col` that of its first key. A block has BLOCK_Q queries
or BLOCK_K keys. WIDTH is the head dim padded to a power of two.
"""
