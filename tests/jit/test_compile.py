"""What the compilers say of the kernels. None of this needs a GPU."""

import itertools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.backends import EVERY_CASE, GPU, both_halves, causal_or_not, kernels_need_gpu, needs_nvrtc, needs_triton
from support.checks import compiled_afresh
from support.v3_tiles import LENGTHS, ablations, backward_choices, forward_choices

from flashtrio.v3.backward.config import LONG_128, NARROW_LIMIT, SLICED, backward_tiles
from flashtrio.v3.config import HEAD_DIMS, WIDE_LIMIT, Extras, Features
from flashtrio.v3.forward.config import forward_tiles
from flashtrio.v3.fp8.config import WIDTHS

SHARED_LIMIT = {80: 99 * 1024, 90: 227 * 1024}  # sm_80's tiles also serve the cards with the least shared memory
SWITCHES = tuple(name for name in Features._fields if name != "extras")
WITH_LAZY_MAX = tuple(name for name in SWITCHES if name != "row_max")


def each_dtype_and(head_dims):
    """float16 changes only conversions. Without a GPU, where time is short, one head dim stands for it."""
    cases = [pytest.param(torch.bfloat16, head_dim, id=f"{head_dim}-bf16") for head_dim in head_dims]
    cases += [
        pytest.param(torch.float16, head_dim, id=f"{head_dim}-fp16") for head_dim in (head_dims if GPU else [128])
    ]
    return pytest.mark.parametrize(("dtype", "head_dim"), cases)


def both_flags(turn):
    """All four settings of two flags. Without a GPU, where time is short, two that set each flag both ways."""
    return [flags for flags in itertools.product((False, True), repeat=2) if EVERY_CASE or (sum(flags) + turn) % 2 == 0]


def assert_compiles_cleanly(program, spill_bytes=0):
    """Returns the machine code."""
    cubin, log = compiled_afresh(program)
    assert max(map(int, re.findall(r"(\d+) bytes (?:stack frame|spill stores)", log))) <= spill_bytes, (
        program.files["variant.cuh"] + log
    )
    assert not any(word in log for word in ("serialized", "ignored", "warning")), log
    return cubin


@needs_triton
@pytest.mark.skipif(GPU, reason="takes a minute and no GPU, so it runs where there is none")
@pytest.mark.parametrize("arch", SHARED_LIMIT)
def test_triton_kernels_fit_the_chip(arch):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    root = Path(__file__).parents[2]
    environment["PYTHONPATH"] = os.pathsep.join([str(root / "src"), str(root / "tests")])
    kernels = json.loads(
        subprocess.check_output([sys.executable, "-m", "support.compile_report", str(arch)], env=environment)
    )
    assert [k for k in kernels if k["shared"] > SHARED_LIMIT[arch]] == []

    main = [k for k in kernels if k["kernel"].endswith("ward") and k["dtype"] == "torch.bfloat16"]
    assert {k["kernel"] for k in main} == {"v1_forward", "v1_backward", "v2_forward", "v2_backward"}
    assert [k for k in main if k["matmul"] is None] == []
    if arch == 90:
        tuned = [k for k in main if k["kernel"].startswith("v2") and k["options"] == "plain"]
        assert {k["matmul"] for k in tuned} == {"wgmma"}
        assert [k for k in tuned if k["kernel"] == "v2_forward" and k["stack"]] == []


@needs_nvrtc
@causal_or_not
@each_dtype_and(HEAD_DIMS)
def test_v3s_forward_neither_spills_nor_serialises_its_matmuls(dtype, causal, head_dim):
    from flashtrio.v3.forward.launch import Variant, forward_program

    choices = forward_choices(head_dim, causal)
    assert len(choices) <= 3
    for tiles in choices:
        assert tiles.shared_bytes(head_dim) <= SHARED_LIMIT[90]
        for saves_low_bits in (low for mask, low in both_flags(HEAD_DIMS.index(head_dim)) if mask == causal):
            variant = Variant(dtype, head_dim, causal, tiles, saves_low_bits=saves_low_bits)
            assert_compiles_cleanly(forward_program(variant))


@needs_nvrtc
@both_halves
@pytest.mark.parametrize(("saves_low_bits", "split_kv"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("head_dim", [128, 256])
def test_the_short_matmuls_on_the_diagonal_serialise_nothing(dtype, head_dim, saves_low_bits, split_kv):
    """The smallest edit can tip ptxas into that, so no variant is left to a GPU."""
    from flashtrio.v3.forward.launch import Variant, forward_program

    for tiles in forward_choices(head_dim, causal=True):
        assert tiles.short_keys
        variant = Variant(dtype, head_dim, True, tiles, saves_low_bits=saves_low_bits, split_kv=split_kv)
        assert_compiles_cleanly(forward_program(variant))


@needs_nvrtc
@pytest.mark.parametrize("saves_low_bits", [False, True])
def test_a_short_s_that_is_serialised_gives_way_to_the_whole_one(saves_low_bits):
    from flashtrio.v3.forward.launch import Variant, forward_program

    (tiles,) = forward_choices(128, causal=True)
    program = forward_program(Variant(torch.bfloat16, 128, True, tiles, saves_low_bits=saves_low_bits))
    # Reading a matmul's result before the wait for it always serialises.
    source = program.files["consumer.cuh"].replace("wait_for_matmuls<PENDING>();", "")
    spoiled = program._replace(files={**program.files, "consumer.cuh": source})
    assert "serialized" in compiled_afresh(spoiled._replace(if_serialised=None)).log
    assert assert_compiles_cleanly(spoiled) == assert_compiles_cleanly(program.if_serialised)


@needs_nvrtc
@pytest.mark.parametrize("saves_low_bits", [False, True])
def test_the_compiler_of_the_stored_results_keeps_the_short_s(saves_low_bits):
    """Otherwise an edit could cost causal calls some speed, and no test would notice."""
    from flashtrio.jit.compiler import compiler_version
    from flashtrio.v3.forward.launch import Variant, forward_program

    if GPU or compiler_version() != "13.0":
        pytest.skip("ptxas may serialise it in another version, and now and then beside a driver")
    (tiles,) = forward_choices(128, causal=True)
    program = forward_program(Variant(torch.bfloat16, 128, True, tiles, saves_low_bits=saves_low_bits))
    assert_compiles_cleanly(program._replace(if_serialised=None))


@needs_nvrtc
@pytest.mark.parametrize(("off", "lazy_max"), [*((off, True) for off in ablations()), ("pingpong", False)])
def test_an_ablation_neither_spills_nor_serialises_its_matmuls(off, lazy_max):
    from flashtrio.v3.forward.launch import Variant, forward_program

    kernels_need_gpu(3, unless=off.count("-") != 1)  # one switch off, or all three, sets every pair in every way
    tiles = ablations()[off]._replace(lazy_max=lazy_max)
    assert_compiles_cleanly(forward_program(Variant(torch.float16, 128, False, tiles)))


@needs_nvrtc
@pytest.mark.parametrize("head_dim", [64, 128, 512])
def test_split_kv_neither_spills_nor_serialises_its_matmuls(head_dim):
    from flashtrio.v3.forward.combine import combine_program
    from flashtrio.v3.forward.launch import Variant, forward_program

    tiles = forward_tiles(head_dim, False, 8192, seqlen_q=64)
    assert_compiles_cleanly(forward_program(Variant(torch.bfloat16, head_dim, False, tiles, split_kv=True)))
    assert_compiles_cleanly(combine_program(torch.bfloat16))


@needs_nvrtc
@each_dtype_and([head_dim for head_dim in HEAD_DIMS if head_dim <= WIDE_LIMIT])
def test_v3s_backward_neither_spills_nor_serialises_its_matmuls(dtype, head_dim):
    from flashtrio.v3.backward.launch import Variant, backward_program
    from flashtrio.v3.backward.workspace import SIDE_KERNELS, Format

    for turn, tiles in enumerate(backward_choices(head_dim), HEAD_DIMS.index(head_dim) + (dtype == torch.float16)):
        assert tiles.shared_bytes(head_dim) <= SHARED_LIMIT[90]
        form = Format(dtype, head_dim, tiles)
        # A deterministic call never gets the long tile.
        for causal, deterministic in [(False, False), (True, False)] if tiles == LONG_128 else both_flags(turn):
            variant = Variant(form._replace(causal=causal), deterministic, recycles=not deterministic)
            assert_compiles_cleanly(backward_program(variant))
        if head_dim <= NARROW_LIMIT and tiles != LONG_128:
            assert_compiles_cleanly(backward_program(Variant(form._replace(may_finish=True))))
        for name in SIDE_KERNELS:
            assert_compiles_cleanly(form.side_program(name))


@needs_nvrtc
@pytest.mark.parametrize("features", [Features(), Features(*[True] * 7)], ids=["plain", "every feature"])
@pytest.mark.parametrize("head_dim", [head_dim for head_dim in HEAD_DIMS if head_dim > WIDE_LIMIT])
def test_the_sliced_backward_neither_spills_nor_serialises_its_matmuls(head_dim, features):
    from flashtrio.v3.backward import sliced
    from flashtrio.v3.backward.workspace import Format

    for target in sliced.TARGETS:
        assert sliced.config_of(target, head_dim).shared_bytes(head_dim) <= SHARED_LIMIT[90]
        form = Format(torch.bfloat16, head_dim, SLICED, features, causal=features.window)
        assert_compiles_cleanly(sliced.sliced_program(form, target))


@needs_nvrtc
@pytest.mark.parametrize(
    ("head_dim", "value_dim", "names"),
    [
        *((128, None, [name]) for name in ("varlen", "window", "softcap", "alibi", "dropout", "row_max")),
        *((*dims, names) for dims in ((64, None), (192, 128), (256, None)) for names in (WITH_LAZY_MAX, SWITCHES)),
    ],
    ids=str,
)
def test_v3s_features_spill_little_and_never_serialise_the_matmuls(head_dim, value_dim, names):
    """Packed sequences cost the backward's producer a few words more than its 24 registers, which it has time for."""
    from flashtrio.v3.backward.launch import Variant, backward_program
    from flashtrio.v3.backward.workspace import Format
    from flashtrio.v3.forward import launch

    features, problem = Features(**dict.fromkeys(names, True)), (torch.bfloat16, head_dim, True)
    forward, backward = forward_tiles(head_dim, True, 8192, features, value_dim), backward_tiles(head_dim, features)
    assert max(tiles.shared_bytes(head_dim, value_dim) for tiles in (forward, backward)) <= SHARED_LIMIT[90]
    allowed = 64 if len(names) > 1 else 16 * features.varlen
    if EVERY_CASE or features.dropout:  # The kernel for training, below, is this one with more to hold.
        assert_compiles_cleanly(launch.forward_program(launch.Variant(*problem, forward, features, value_dim)), allowed)
    # Beside dropout's counters, the addresses of O's low bits put eight more words on the stack.
    training = launch.Variant(*problem, forward, features, value_dim, saves_low_bits=True)
    assert_compiles_cleanly(launch.forward_program(training), max(allowed, 32 * features.dropout))
    form = Format(torch.bfloat16, head_dim, backward, features, True, features.varlen and head_dim <= NARROW_LIMIT)
    variant = Variant(form, recycles=not features.varlen, value_dim=value_dim)
    assert_compiles_cleanly(backward_program(variant), allowed)


@needs_nvrtc
@each_dtype_and(WIDTHS)
def test_fp8_neither_spills_nor_serialises_its_matmuls(dtype, head_dim):
    from flashtrio.v3.fp8 import int8_quantize, quantize
    from flashtrio.v3.fp8.config import INT8_TILES, forward_tiles
    from flashtrio.v3.fp8.launch import Variant, forward_program

    assert_compiles_cleanly(quantize.quantize_program(quantize.Variant(dtype, head_dim)))
    late = dtype == torch.bfloat16
    assert_compiles_cleanly(int8_quantize.quantize_program(dtype, head_dim, varlen=not late, late=late))
    features = Features(varlen=True, window=True, softcap=True, sinks=True) if dtype == torch.float16 else Features()
    int8 = Variant(dtype, head_dim, True, True, INT8_TILES[head_dim], features, int8=True)
    assert int8.shared_bytes <= SHARED_LIMIT[90]
    assert_compiles_cleanly(forward_program(int8))
    for causal, block_scales in both_flags(WIDTHS.index(head_dim) + (dtype == torch.float16)):
        if dtype == torch.float16 and not block_scales:  # Without block scales the output is always bfloat16.
            continue
        choices = {forward_tiles(head_dim, causal, seqlen, block_scales) for seqlen in LENGTHS}
        assert len(choices) <= 3
        for tiles in choices:
            assert tiles.shared_bytes(head_dim, block_scales) <= SHARED_LIMIT[90]
            assert_compiles_cleanly(forward_program(Variant(dtype, head_dim, causal, block_scales, tiles)))


@needs_nvrtc
@pytest.mark.parametrize(("dims", "is_e4m3"), [((128, 128), False), ((128, 128), True), ((64, 512), False)])
def test_the_paged_kernels_spill_little_and_never_serialise_the_matmuls(dims, is_e4m3):
    from flashtrio.v3.paged.config import tiles_for
    from flashtrio.v3.paged.launch import Variant, paged_program

    variant = Variant(torch.bfloat16, *dims, is_e4m3, tiles_for(*dims, is_e4m3))
    assert variant.shared_bytes <= SHARED_LIMIT[90]
    assert_compiles_cleanly(paged_program(variant), 16 * is_e4m3)


@needs_nvrtc
@needs_triton  # for its disassembler
@each_dtype_and((64, 128))
@pytest.mark.parametrize("features", [False, True], ids=["plain", "every feature"])
def test_the_decoding_kernel_neither_spills_nor_loses_its_eviction_policy(dtype, head_dim, features, tmp_path):
    """A copy whose address in shared memory has a uniform part gets an odd, and so invalid, descriptor from ptxas."""
    import triton

    from flashtrio.decode import split_kv_cuda
    from flashtrio.decode.config import Problem, cuda_config

    assert_compiles_cleanly(split_kv_cuda.combine_program(dtype, head_dim))
    for many_heads, many_rows in both_flags(features + head_dim // 64):
        heads, rows = 512 if many_heads else 8, 16 if many_rows else 4
        sizes, _ = cuda_config(Problem(head_dim, dtype, heads, rows, 4096, None), 132)
        program = split_kv_cuda.program(split_kv_cuda.Variant(dtype, head_dim, sizes, *[features] * 4))
        (cubin := tmp_path / "stream.cubin").write_bytes(assert_compiles_cleanly(program))
        code = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, cubin], text=True)
        assert {int(register) % 2 for register in re.findall(r"LDGSTS.*desc\[UR(\d+)\]", code)} == {0}


def tapes():
    """A table of relative positions and a mask of documents, as their kernels get them."""
    from flashtrio.mods.record import Recorder

    table, documents = torch.zeros(4, 16, requires_grad=True), torch.zeros(9, dtype=torch.int64)
    return Recorder(table.device, table.dtype).tapes_of(
        score_mod=lambda score, b, h, i, j: score + table[h, (i - j).clamp(0, 15)],
        mask_mod=lambda b, h, i, j: (documents[i] == documents[j]) | (i // 64 > j),
    )


@needs_nvrtc
@pytest.mark.parametrize(
    ("head_dim", "kind"),
    [(64, "stored"), (128, "stored"), (256, "stored"), (128, "evaluated"), (64, "bias"), (128, "bias"), (128, "table")],
)
def test_v3s_extras_spill_little_and_never_serialise_the_matmuls(head_dim, kind):
    """The backward's producer has a list to follow, and spills a few words as it does for packed sequences."""
    from flashtrio.v3.backward.launch import Variant, backward_program
    from flashtrio.v3.backward.workspace import Format
    from flashtrio.v3.forward import launch
    from flashtrio.v3.sparse.lists import Tiling, sparse_program

    extras = {
        "stored": Extras(sparse=True, stored_bits=True),
        "evaluated": Extras(mask=True, block_mask=True, mask_mod=tapes()["mask_mod"], sparse=True),
        "bias": Extras(bias=torch.bfloat16, tiled_bias=True),
        "table": Extras(score_mod=tapes()["score_mod"], trains=True),
    }[kind]
    features = Features(extras=extras)
    tiles = forward_tiles(head_dim, False, 8192, features)
    forward = launch.Variant(torch.bfloat16, head_dim, False, tiles, features, saves_low_bits=True)
    backward = Variant(Format(torch.bfloat16, head_dim, backward_tiles(head_dim, features), features))
    assert max(forward.shared_bytes, backward.shared_bytes) <= SHARED_LIMIT[90]
    assert_compiles_cleanly(launch.forward_program(forward))
    assert_compiles_cleanly(backward_program(backward._replace(recycles=not extras.tiled_bias)), 32)
    if kind == "evaluated":
        for name in ("classify", "list"):
            assert_compiles_cleanly(sparse_program(name, Tiling(64, 128, True, True, True), True, features))
