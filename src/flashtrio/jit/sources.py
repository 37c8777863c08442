"""CUDA sources that ship in the package."""

from importlib import resources


def cuda_files(*folders: str) -> dict[str, str]:
    """The sources in these folders of the library, by file name."""
    files = (file for folder in folders for file in resources.files("flashtrio").joinpath(folder).iterdir())
    return {file.name: file.read_text() for file in files if file.name.endswith((".cu", ".cuh"))}
