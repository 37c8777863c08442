"""CUDA sources that ship in a package."""

from importlib import resources


def cuda_files(package: str) -> dict[str, str]:
    """The files in its folder cuda/, by name."""
    folder = resources.files(package) / "cuda"
    return {file.name: file.read_text() for file in folder.iterdir() if file.name.endswith((".cu", ".cuh"))}
