"""The text of the WGMMA instructions that wgmma.cuh calls."""


def wgmma_wrappers(width: int, kind: str, itemsize: int) -> str:
    """The CUDA functions for a 64 x `width` result. The operands have the PTX type `kind`, of `itemsize` bytes.

    Inline PTX has to name each register of the result, so each width needs functions of its own.
    """
    n = width // 2
    registers = ", ".join(f"%{i}" for i in range(n))
    instruction = f"wgmma.mma_async.sync.aligned.m64n{width}k{32 // itemsize}.f32.{kind}.{kind} {{{registers}}}"
    written, updated = (", ".join(f'"{access}f"(c[{i}])' for i in range(n)) for access in "=+")
    # Only 16-bit instructions end in flags that transpose an operand in shared memory.
    both_flags, one_flag = (f", %{n}, %{n + 1}", f", %{n}") if itemsize == 2 else ("", "")
    a_registers = ", ".join(f"%{n + i}" for i in range(1, 5))
    return f"""
template <int A, int B> INLINE void mma_shared(float (&c)[{n}], u64 a, u64 b) {{
  asm volatile("{instruction}, %{n + 2}, %{n + 3}, 0, 1, 1{both_flags};" : {written} : "n"(A), "n"(B), "l"(a), "l"(b));
}}
template <int A, int B> INLINE void mma_shared(float (&c)[{n}], u64 a, u64 b, int add) {{
  asm volatile("{{.reg .pred add; setp.ne.b32 add, %{n + 4}, 0;"
               "{instruction}, %{n + 2}, %{n + 3}, add, 1, 1{both_flags};}}"
               : {updated} : "n"(A), "n"(B), "l"(a), "l"(b), "r"(add));
}}
template <int B> INLINE void mma_registers(float (&c)[{n}], const u32* a, u64 b, int add) {{
  asm volatile("{{.reg .pred add; setp.ne.b32 add, %{n + 6}, 0;"
               "{instruction}, {{{a_registers}}}, %{n + 5}, add, 1, 1{one_flag};}}"
               : {updated} : "n"(B), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(add));
}}
"""


def int8_wrappers(width: int) -> str:
    """The same for signed bytes in shared memory. The floats of the result then hold the bits of 32-bit integers."""
    n = width // 2
    registers = ", ".join(f"%{i}" for i in range(n))
    instruction = f"wgmma.mma_async.sync.aligned.m64n{width}k32.s32.s8.s8 {{{registers}}}, %{n}, %{n + 1}"
    results = (", ".join(f'"{access}r"(reinterpret_cast<int&>(c[{i}]))' for i in range(n)) for access in "=+")
    return "".join(
        f"""
INLINE void {name}(float (&c)[{n}], u64 a, u64 b) {{
  asm volatile("{instruction}, {adds};" : {result} : "l"(a), "l"(b));
}}
"""
        for adds, (name, result) in enumerate(zip(("mma_int8", "mma_int8_add"), results, strict=True))
    )
