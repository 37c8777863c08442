"""Run the notebooks under papermill, side by side. Each is replaced only when it has run to its end."""

import argparse
import os
import shutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import nbformat
import papermill
from traitlets.config import Config

HERE = Path(__file__).resolve().parent
NOTEBOOKS = [path.relative_to(HERE) for pattern in ("*.ipynb", "more/*.ipynb") for path in sorted(HERE.glob(pattern))]
# The scoreboard fills in their tables.
PAGES = ("README.md", "docs/fp8.md", "docs/sparse.md", "docs/decoding.md", "docs/ring.md")


def run(notebook: Path, target: Path, parameters: dict[str, str]) -> None:
    print(f"running {notebook.name}", file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory() as folder:
        # Without this, a "python3" kernel that the user has registered for another environment would be taken.
        os.environ |= {"JUPYTER_DATA_DIR": folder, "IPYTHONDIR": folder}
        scratch = Path(folder, notebook.name)
        config = Config(KernelManager={"transport": "ipc", "ip": f"{folder}/kernel"} if os.name == "posix" else {})
        options = {"kernel_name": "python3", "progress_bar": False, "config": config, "shutdown_kernel": "immediate"}
        done = papermill.execute_notebook(notebook, scratch, parameters, cwd=notebook.parent, **options)
        # Drop timings, paths and this run's parameters, so that the same results give the same file.
        done.metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
        done.cells = [cell for cell in done.cells if "injected-parameters" not in cell.metadata.get("tags", [])]
        for cell in done.cells:
            cell.metadata = {"tags": cell.metadata["tags"]} if cell.metadata.get("tags") else {}
        nbformat.write(done, scratch)
        shutil.move(scratch, target.with_suffix(".partial"))
    target.with_suffix(".partial").replace(target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", help="a folder of experiments/results; by default this card's, else the H100's")
    parser.add_argument("--into", type=Path, help="write notebooks, figures and pages here, not into the checkout")
    arguments = parser.parse_args()
    parameters = {"gpu": arguments.gpu} if arguments.gpu else {}
    targets = HERE
    if arguments.into:
        targets = arguments.into.resolve()
        for page in PAGES:
            (targets / page).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(HERE.parent / page, targets / page)
    (targets / "more").mkdir(parents=True, exist_ok=True)
    os.environ["NOTEBOOK_OUTPUT"] = str(targets if arguments.into else HERE.parent)
    with ProcessPoolExecutor(min(len(NOTEBOOKS), os.cpu_count() or 1)) as pool:
        for future in [pool.submit(run, HERE / name, targets / name, parameters) for name in NOTEBOOKS]:
            future.result()


if __name__ == "__main__":
    main()
