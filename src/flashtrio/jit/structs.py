"""Packing a kernel's arguments. Each struct is declared once, in CUDA, and its packer is generated from that text.

Such a struct lists its data members first, before any blank line. A member is a number, a pointer, another such struct,
or an array of those with a literal length.
"""

import re
import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor

from .sources import cuda_files

NUMBERS = {"u8": "B", "int": "i", "u32": "I", "u64": "Q", "float": "f"}
MEMBER = re.compile(r"\s*(\*?)\s*(\w+)(?:\[(\d+)\])?\s*")


class Layout(NamedTuple):
    format: str  # As the struct module reads it, with explicit padding.
    offsets: dict[str, int]
    pointers: dict[str, int]  # The offset of each pointer outside an array, by its path through the nested structs.
    size: int
    alignment: int


def packer(name: str, *folders: str, main: str | None = None) -> Callable[..., bytes]:
    """A function that takes every member of the struct by keyword, and returns the struct's bytes.

    The struct is looked for in the folders' file `main`, and then in their headers. A pointer is given as an address,
    and a nested struct or an array as bytes.
    """
    layout = layout_of(name, _source(folders, main))
    members = ", ".join(layout.offsets)
    # Keywords cost the host almost nothing if Python itself binds them, as it does for a namedtuple.
    pack = eval(f"lambda *, {members}: _pack({members})", {"_pack": struct.Struct(f"<{layout.format}").pack})
    pack.__qualname__ = name
    return pack


def pointer_setter(
    name: str, *folders: str, main: str | None = None, **paths: str
) -> Callable[[bytes], Callable[..., bytes]]:
    """A function that takes a packed struct, and returns one that gives a copy of it with other addresses.

    Each keyword names a pointer by its path, as in `k="cache.k.base"`, and the last function takes the same keywords.
    That is several times faster than packing nested structs anew.
    """
    layout = layout_of(name, _source(folders, main))
    pointers = sorted(paths, key=lambda pointer: layout.pointers[paths[pointer]])
    starts = [layout.pointers[paths[pointer]] for pointer in pointers]
    gaps = [f"{end - begin}s" for begin, end in zip([0, *(x + 8 for x in starts)], [*starts, layout.size], strict=True)]
    kept = [f"_{index}" for index in range(len(gaps))]
    values = "".join(f"{gap}, {pointer}, " for gap, pointer in zip(kept, pointers, strict=False)) + kept[-1]
    pack, cut = struct.Struct("<" + "Q".join(gaps)).pack, struct.Struct("<" + "8x".join(gaps)).unpack
    around = eval(f"lambda {', '.join(kept)}: lambda *, {', '.join(pointers)}: _pack({values})", {"_pack": pack})
    return lambda packed: around(*cut(packed))


def _source(folders: tuple[str, ...], main: str | None) -> str:
    files = cuda_files(*folders)
    headers = [text for file, text in files.items() if file.endswith(".cuh")]
    return "\n".join([files[main], *headers] if main else headers)


def address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


def layout_of(name: str, source: str) -> Layout:
    """Lays the members out as a C compiler does."""
    found = re.search(rf"struct (?:alignas\((\d+)\) )?{name} \{{(.*?)(?:\}};|\n\n)", source, re.DOTALL)
    if found is None:
        raise LookupError(f"the CUDA sources declare no struct {name}")
    codes, offsets, size, alignment = [], {}, 0, int(found[1] or 1)
    pointers: dict[str, int] = {}
    for member, code, member_alignment, within in _members(re.sub(r"//.*", "", found[2]), source):
        padding = -size % member_alignment
        codes.append(f"{padding}x{code}")
        offsets[member] = size + padding
        pointers |= {path: size + padding + offset for path, offset in within.items()}
        size += padding + struct.calcsize(code)
        alignment = max(alignment, member_alignment)
    padding = -size % alignment
    return Layout(f"{''.join(codes)}{padding}x", offsets, pointers, size + padding, alignment)


def _members(body: str, source: str) -> Iterator[tuple[str, str, int, dict[str, int]]]:
    """Each member's name, format and alignment, and the offsets of the pointers within it."""
    for declaration in filter(str.strip, body.split(";")):
        kind, declarators = re.split(r"\b(?=[ *])", declaration.strip().removeprefix("const "), maxsplit=1)
        for declarator in declarators.split(","):
            if (member := MEMBER.fullmatch(declarator)) is None:
                raise ValueError(f"{declaration.strip()!r} is not a data member that the host can pack")
            pointer, name, count = member.groups()
            if pointer or kind in NUMBERS:
                code = "Q" if pointer else NUMBERS[kind]
                size = alignment = struct.calcsize(code)
                within = {name: 0} if pointer else {}
            else:
                *_, pointers, size, alignment = layout_of(kind, source)
                code, within = f"{size}s", {f"{name}.{path}": offset for path, offset in pointers.items()}
            yield (name, code, alignment, within) if count is None else (name, f"{size * int(count)}s", alignment, {})
