"""Building and combining block masks."""

import pickle

import pytest
import torch

from flashtrio import BlockMask

ONES = torch.ones(2, 2, dtype=torch.bool)


def picture(block_mask):
    return " ".join("".join(".x"[attends] for attends in line) for line in block_mask.blocks.tolist())


def test_the_patterns():
    local, first = BlockMask.local(500), BlockMask.global_blocks(500)
    assert picture(BlockMask.butterfly(81, block_size=16)) == "xxx.x. xx.x.x x.xx.. .xxx.. x...xx .x..xx"
    assert picture(local) == "xx.. xxx. .xxx ..xx"
    assert picture(BlockMask.local(257, radius=0)) == "x.. .x. ..x"
    assert picture(first) == "xxxx x... x... x..."
    assert picture(BlockMask.global_blocks(257, count=2)) == "xxx xxx xx."
    assert picture(local | first) == "xxxx xxx. xxxx x.xx"
    assert picture(local & first) == "xx.. x... .... ...."
    assert BlockMask.local(300, radius=2**70).blocks.all()


def test_a_mask_cannot_be_changed_through_a_tensor():
    blocks = ONES.clone()
    block_mask = BlockMask(blocks)
    blocks.zero_(), block_mask.blocks.zero_()
    assert picture(block_mask) == "xx xx"


def test_a_stored_mask_holds_only_its_arguments():
    stored = pickle.dumps(BlockMask.local(96, block_size=32))
    assert b"_lists" not in stored
    assert (picture(pickle.loads(stored)), pickle.loads(stored).block_size) == ("xx. xxx .xx", 32)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: BlockMask([[True]]), TypeError, "blocks must be a dense torch.bool tensor.*list"),
        (lambda: BlockMask(ONES.int()), TypeError, "torch.int32"),
        (lambda: BlockMask(ONES.to_sparse()), TypeError, "sparse_coo"),
        (lambda: BlockMask(ONES[0]), ValueError, r"blocks must have shape .* got \(2,\)"),
        (lambda: BlockMask(ONES, 48), ValueError, "block_size must be a power of two from 16"),
        (lambda: BlockMask(ONES, 8), ValueError, "got 8"),
        (lambda: BlockMask(ONES, (16, 256)), TypeError, "block_size must be an int, got tuple"),
        (lambda: BlockMask.butterfly(64, block_size=0), ValueError, "block_size"),
        (lambda: BlockMask.butterfly(2**22), ValueError, "at most 32767 blocks along an axis, got 32768"),
        (lambda: BlockMask(ONES[:1, :1].expand(1, 2**15)), ValueError, "at most 32767 blocks"),
        (lambda: BlockMask.butterfly(64.0), TypeError, "seqlen must be an int"),
        (lambda: BlockMask.local(64, radius=-1), ValueError, "radius must be at least 0"),
        (lambda: BlockMask.global_blocks(64, count=True), TypeError, "count must be an int"),
        (lambda: BlockMask(ONES) | BlockMask(ONES, 64), ValueError, "blocks of 128 .* blocks of 64"),
        (lambda: BlockMask(ONES) & BlockMask(ONES[:1]), ValueError, "combine only"),
        (lambda: BlockMask(ONES.expand(2, 2, 2)) & BlockMask(ONES.expand(3, 2, 2)), ValueError, "combine only"),
        (lambda: BlockMask(ONES) | 1, TypeError, "unsupported operand"),
    ],
)
def test_bad_arguments(build, error, message):
    with pytest.raises(error, match=message):
        build()
