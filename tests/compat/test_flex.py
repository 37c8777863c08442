"""compat.flex_attention, against torch's own.

torch's eager version reads only a BlockMask's mask_mod, whereas its kernels also follow the lists. Where the two
differ, the tests spell out what the kernels do.
"""

from functools import partial

import pytest
import torch
from support.backends import DEVICE
from support.checks import compare, incoming, inputs, leaves
from torch.nn.attention import flex_attention as flex

import flashtrio
from flashtrio.compat import flex_attention
from flashtrio.reference import standard_attention

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:return_lse is deprecated")
SEQLENS = 70, 90


def tensors(seqlens=SEQLENS, kv_heads=4, kv_batch=2):
    shapes = (2, 4, seqlens[0], 16), (kv_batch, kv_heads, seqlens[1], 16), (kv_batch, kv_heads, seqlens[1], 8)
    return [torch.randn(shape, dtype=torch.float64).to(DEVICE) for shape in shapes]


def score_mod(score, b, h, q_idx, kv_idx):
    return score.tanh() * (h + 1) + (q_idx - kv_idx + b) / 16


def band(b, h, q_idx, kv_idx):
    """It leaves blocks of 16 empty, partial and full, and the first rows without keys."""
    return (kv_idx < q_idx - 2) & (q_idx - kv_idx < 40 + 9 * h + 5 * b)


def banded(batch=2, heads=4, size=16, mask_mod=band):
    return flex.create_block_mask(mask_mod, batch, heads, *SEQLENS, device=DEVICE, BLOCK_SIZE=size)


def reference(query, key, value, **options):
    q, k, v = (x.expand(len(query), -1, -1, -1).transpose(1, 2) for x in (query, key, value))
    return standard_attention(q, k, v, **options).transpose(1, 2)


def assert_same_gradients(function, expected, *given):
    def with_gradients(function):
        own = leaves(*given)
        out = function(*own)
        return out, torch.autograd.grad(out.square().sum(), own)

    torch.testing.assert_close(with_gradients(function), with_gradients(expected))


@pytest.fixture
def torchs(monkeypatch):
    """torch's function, without the pass through Dynamo that takes a second for each new call."""
    monkeypatch.setattr(flex, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)
    return flex.flex_attention


@pytest.mark.parametrize("size", [16, 128, (16, 32), (32, 16), 24, 8], ids=str)
def test_partial_and_full_blocks_of_any_size(size, torchs):
    options, given = {"score_mod": score_mod, "block_mask": banded(size=size), "scale": 0.3}, tensors()
    torch.testing.assert_close(flex_attention(*given, **options), torchs(*given, **options))
    expected = partial(reference, score_mod=score_mod, mask_mod=band, scale=0.3)
    assert_same_gradients(partial(flex_attention, **options), expected, *given)


@pytest.mark.parametrize(("batch", "heads"), [(None, None), (2, None), (None, 4)])
@pytest.mark.parametrize("size", [16, 24])
def test_a_block_mask_broadcasts(batch, heads, size, torchs):
    def mask_mod(b, h, q_idx, kv_idx):
        return band(b if batch else 0, h if heads else 0, q_idx, kv_idx)

    block_mask, given = banded(batch, heads, size, mask_mod), tensors()
    torch.testing.assert_close(*(f(*given, block_mask=block_mask) for f in (flex_attention, torchs)))


@pytest.mark.parametrize(("kv_heads", "kv_batch"), [(2, 2), (1, 2), (4, 1), (2, 1)])
def test_shared_keys(kv_heads, kv_batch, torchs):
    options, given = {"block_mask": banded(), "enable_gqa": True}, tensors(kv_heads=kv_heads, kv_batch=kv_batch)
    torch.testing.assert_close(flex_attention(*given, score_mod, **options), torchs(*given, score_mod, **options))
    assert_same_gradients(partial(flex_attention, **options), partial(reference, mask_mod=band), *given)


def test_the_outputs_layout_follows_the_querys(torchs):
    query, key, value = tensors()
    out = flex_attention(query, key, value, kernel_options={"BLOCK_M": 32})
    torch.testing.assert_close(out, torchs(query, key, value))
    assert out.is_contiguous()
    assert (
        flex_attention(query.transpose(1, 2).contiguous().transpose(1, 2), key, value).transpose(1, 2).is_contiguous()
    )


def test_the_lse_and_the_row_maxima(torchs):
    given, options = tensors(), {"score_mod": score_mod, "block_mask": banded()}
    indices = torch.meshgrid(*(torch.arange(size, device=DEVICE) for size in (2, 4, *SEQLENS)), indexing="ij")
    s = score_mod(given[0] @ given[1].mT / 4, *indices).masked_fill(~band(*indices), -torch.inf)
    out, lse, row_max = torchs(*given, **options), s.logsumexp(3), s.amax(3)  # On a CPU torch returns only the first.
    torch.testing.assert_close(flex_attention(*given, return_lse=True, **options), (out, lse))
    for wants_lse, wants_max in ((True, True), (True, False), (False, True), (False, False)):
        got = flex_attention(*given, return_aux=flex.AuxRequest(lse=wants_lse, max_scores=wants_max), **options)
        assert isinstance(got[1], flex.AuxOutput)
        torch.testing.assert_close(got, (out, (lse if wants_lse else None, row_max if wants_max else None)))


def test_a_captured_tensor_is_trained():
    def with_table(function, query, key, value, table):
        return function(query, key, value, score_mod=lambda s, b, h, q_idx, kv_idx: s + table[h, q_idx - kv_idx])

    ours, expected = partial(flex_attention, block_mask=banded()), partial(reference, mask_mod=band)
    table = torch.randn(4, 100, dtype=torch.float64).to(DEVICE)
    assert_same_gradients(partial(with_table, ours), partial(with_table, expected), *tensors(), table)


def is_even(b, h, q_idx, kv_idx):
    return (q_idx + kv_idx) % 2 == 0


def listed(size, with_full=True, mask_mod=is_even):
    """Three by three blocks. The lists are out of order, and what follows their ends would be valid."""
    lists = [[2, 0, 1], [[2, 0, 1], [1, 2, 0], [1, 0, 2]], [0, 1, 1], [[1, 0, 2], [0, 1, 2], [2, 1, 0]]]
    lists = [torch.tensor([[x]], dtype=torch.int32, device=DEVICE) for x in lists[: 4 if with_full else 2]]
    return flex.BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=size, mask_mod=mask_mod)


def spelled_out(blocks, size):
    """0 stands for an unlisted block, 1 for a partial one and 2 for a full one."""
    kinds = torch.tensor(blocks, device=DEVICE).repeat_interleave(size, 0).repeat_interleave(size, 1)
    index = torch.arange(3 * size, device=DEVICE)
    return (kinds == 2) | ((kinds == 1) & is_even(0, 0, index[:, None], index))


@pytest.mark.parametrize("size", [16, 10])
@pytest.mark.parametrize(
    ("options", "blocks"),
    [
        ({}, [[1, 0, 1], [2, 0, 0], [0, 1, 2]]),
        ({"with_full": False}, [[1, 0, 1], [0, 0, 0], [0, 1, 0]]),
        ({"mask_mod": None}, [[2, 0, 2], [2, 0, 0], [0, 2, 2]]),
    ],
    ids=["both lists", "no full blocks", "no mask_mod"],
)
def test_mask_mod_decides_only_within_partial_blocks(size, options, blocks):
    """It would show half of each unlisted block, and hide half of each full one."""
    ours = partial(flex_attention, block_mask=listed(size, **options))
    assert_same_gradients(ours, partial(reference, mask=spelled_out(blocks, size)), *tensors((3 * size, 3 * size)))


def test_in_16_bits():
    """On a GPU this reaches the fastest kernel, which may leave out mask_mod in the full blocks."""
    block_mask, (q, k, v) = listed(128), inputs(384, 384)

    def attend(q, k, v, return_lse):
        out, lse = flex_attention(*(x.transpose(1, 2) for x in (q, k, v)), block_mask=block_mask, return_lse=return_lse)
        return out.transpose(1, 2), lse

    expected = partial(standard_attention, mask=spelled_out([[1, 0, 1], [2, 0, 0], [0, 1, 2]], 128))
    compare(attend, expected, q, k, v, *incoming(q, v, through_lse=True))


@pytest.mark.parametrize("how", ["eager", "inference", "compiled"])
def test_lists_that_change_are_read_again(how):
    given, function = tensors((48, 48)), flex_attention
    if how == "compiled":
        torch.compiler.reset()
        function = torch.compile(flex_attention, backend="aot_eager", fullgraph=True)
    with torch.inference_mode(how == "inference"):
        block_mask = listed(16)

        def assert_is(blocks):
            expected = reference(*given, mask=spelled_out(blocks, 16))
            torch.testing.assert_close(function(*given, block_mask=block_mask), expected)

        assert_is([[1, 0, 1], [2, 0, 0], [0, 1, 2]])
        block_mask.kv_num_blocks[0, 0, 1] = 1
        assert_is([[1, 0, 1], [2, 1, 0], [0, 1, 2]])
        block_mask.full_kv_indices = block_mask.full_kv_indices.roll(1, 2)
        block_mask.full_kv_num_blocks[0, 0, 1] = 0
        assert_is([[1, 0, 1], [0, 1, 0], [2, 1, 0]])


def test_a_mask_first_used_for_inference_can_then_train():
    ours, given = partial(flex_attention, block_mask=banded()), tensors()
    with torch.inference_mode():
        ours(*given)
    assert_same_gradients(ours, partial(reference, mask_mod=band), *given)


def test_decoding_with_one_row_of_blocks():
    """A decoder cuts the row out of the whole mask, and gives it a shifted mask_mod and new lengths."""
    (query, key, value), position = tensors(), torch.tensor(50, device=DEVICE)
    row = banded()[:, :, 3:4]
    row.mask_mod = lambda b, h, q_idx, kv_idx: band(b, h, q_idx + position, kv_idx)
    expected = reference(query, key, value, mask_mod=band)[:, :, 50:51]
    for length in (64, 90):
        row.seq_lengths = 1, length
        out = flex_attention(query[:, :, 50:51], key[:, :, :length], value[:, :, :length], block_mask=row)
        torch.testing.assert_close(out, expected)


def test_compiled():
    block_mask = banded()

    def function(query, key, value):
        out, aux = flex_attention(query, key, value, score_mod, block_mask, return_aux=flex.AuxRequest(lse=True))
        return out + aux.lse[..., None].clamp(min=-9)

    torch.compiler.reset()
    assert_same_gradients(torch.compile(function, backend="aot_eager", fullgraph=True), function, *tensors())


def test_errors():
    query, key, value = tensors()
    too_few_rows = listed(16)
    too_few_rows.seq_lengths = SEQLENS
    for change, error, message in [
        ({"query": query[0]}, ValueError, "query must have shape"),
        ({"key": None}, TypeError, "key must be a torch.Tensor"),
        ({"query": query[:1]}, ValueError, "key must have a batch of 1 or query's"),
        ({"key": key[:, :2], "value": value[:, :2]}, ValueError, "unless enable_gqa=True"),
        ({"key": key[:, :3], "value": value[:, :3], "enable_gqa": True}, ValueError, "must divide"),
        ({"return_lse": True, "return_aux": flex.AuxRequest(lse=True)}, ValueError, "cannot both be given"),
        ({"block_mask": flashtrio.BlockMask.local(90)}, TypeError, "got flashtrio.*BlockMask"),
        ({"block_mask": listed(16)}, ValueError, "block_mask must be made for"),
        ({"block_mask": banded(heads=2)}, ValueError, "block_mask must be made for"),
        ({"block_mask": too_few_rows}, ValueError, "must list 5 blocks of queries"),
        ({"score_mod": lambda s, b, h, q_idx, kv_idx: s.atan()}, ValueError, "`atan`"),
    ]:
        with pytest.raises(error, match=message):
            flex_attention(**{"query": query, "key": key, "value": value} | change)
