"""tanh, which Triton lacks."""

import triton
import triton.language as tl


@triton.jit
def quick_tanh(x: tl.tensor) -> tl.tensor:
    """One instruction, with enough bits for 16-bit inputs. The interpreter cannot run it."""
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def exact_tanh(x: tl.tensor) -> tl.tensor:
    """tanh to float32's last bits. Near 0, where 1 - exp(-2x) cancels, it uses five terms of the continued fraction."""
    size = tl.abs(x)
    small = tl.minimum(size, 0.75)
    square = small * small
    decay = tl.exp(-2 * tl.minimum(size, 20.0))
    shortfall = square * (315 + 14 * square) / (945 + square * (420 + 15 * square))
    y = tl.where(size < 0.75, small - small * shortfall, 1 - 2 * decay / (1 + decay))
    return tl.where(x < 0, -y, tl.where(x > 0, y, x))
