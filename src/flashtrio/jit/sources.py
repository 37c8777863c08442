"""CUDA sources that ship in a package."""

from importlib import resources


def cuda_files(*packages: str) -> dict[str, str]:
    """The files in their folders cuda/, by name."""
    files = (file for package in packages for file in (resources.files(package) / "cuda").iterdir())
    return {file.name: file.read_text() for file in files if file.name.endswith((".cu", ".cuh"))}
