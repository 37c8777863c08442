"""The packers that are generated from CUDA structs agree with the compiler on every member's offset."""

import struct
import subprocess

import pytest
from support.backends import needs_nvrtc

from flashtrio.jit.structs import layout_of, packer, pointer_setter

SOURCE = """
using u8 = unsigned char;
using u32 = unsigned;
using u64 = unsigned long long;
struct alignas(64) Map { u64 opaque[16]; };
struct Inner {
  u8 bytes[3];  // A comment; with a semicolon.
  const float *first, *second;
  int count;

  int method() const { return count; }
};
struct Outer {
  u32 flag;
  Inner inner[2];
  float scale;
  Map map;
  Inner one;
  int last;
};
"""


@pytest.mark.parametrize("name", ["Map", "Inner", "Outer"])
def test_a_layout_is_the_c_compilers(name):
    layout = layout_of(name, SOURCE)
    checks = [f"sizeof({name}) == {layout.size}", f"alignof({name}) == {layout.alignment}"]
    checks += [
        f"__builtin_offsetof({name}, {member}) == {offset}"
        for member, offset in (layout.offsets | layout.pointers).items()
    ]
    program = SOURCE + "".join(f"static_assert({check});\n" for check in checks)
    subprocess.run(["g++", "-std=c++17", "-fsyntax-only", "-xc++", "-"], input=program, text=True, check=True)
    assert struct.calcsize(f"<{layout.format}") == layout.size


def test_pointers_are_found_in_nested_structs_and_not_in_arrays():
    assert list(layout_of("Outer", SOURCE).pointers) == ["one.first", "one.second"]


def test_setting_pointers_is_packing_anew(monkeypatch):
    monkeypatch.setattr("flashtrio.jit.structs.cuda_files", lambda: {"all.cuh": SOURCE})

    def packed(first, second):
        one = packer("Inner")(bytes=b"abc", first=first, second=second, count=4)
        return packer("Outer")(flag=1, inner=b"x", scale=0.5, map=b"y", one=one, last=7)

    with_pointers = pointer_setter("Outer", b="one.second", a="one.first")(packed(1, 2))
    assert with_pointers(a=2**40, b=2**63) == packed(2**40, 2**63)
    with pytest.raises(KeyError, match="last"):
        pointer_setter("Outer", a="last")


def test_a_method_among_the_members_is_refused():
    with pytest.raises(ValueError, match="is not a data member"):
        layout_of("Bad", "struct Bad {\n  int x;\n  int twice(int y);\n};")


@needs_nvrtc
def test_a_packer_needs_every_member_by_name():
    from flashtrio.v3.arguments import pack_low_bits

    assert pack_low_bits(groups=3, data=2**40) == struct.pack("<QI4x", 2**40, 3)
    with pytest.raises(TypeError, match="groups"):
        pack_low_bits(data=0)
