"""The CUDA sources that ship in the package, and the header that holds a kernel variant's constants."""

from collections.abc import Mapping
from importlib import resources

import torch

PTX_TYPES = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float8_e4m3fn: "e4m3"}


def cuda_files(*folders: str) -> dict[str, str]:
    """The sources in these folders of the library, by file name."""
    files = (file for folder in folders for file in resources.files("flashtrio").joinpath(folder).iterdir())
    return {file.name: file.read_text(encoding="utf-8") for file in files if file.name.endswith((".cu", ".cuh"))}


def variant_header(dtype: torch.dtype, constants: Mapping[str, int]) -> str:
    """The text of variant.cuh. It names the 16-bit type ELEMENT, and defines each constant in upper case."""
    lines = [f'#define ELEMENT "{PTX_TYPES[dtype]}"']
    for name, value in constants.items():
        kind, text = ("bool", str(value).lower()) if isinstance(value, bool) else ("int", f"{value:d}")
        lines.append(f"constexpr {kind} {name.upper()} = {text};")
    return "\n".join([*lines, ""])
