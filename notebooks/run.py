"""Run the notebooks under papermill, side by side.

A notebook writes its figures and pages into a scratch folder. They replace the published ones only when it has run to
its end, so neither an error nor Ctrl-C leaves a file half written.
"""

import argparse
import ast
import contextlib
import functools
import json
import os
import shutil
import signal
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

import nbformat
import papermill
import psutil  # type: ignore[import-untyped]
from nbclient.exceptions import DeadKernelError
from traitlets.config import Config

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
NOTEBOOKS = {path.stem: path for pattern in ("*.ipynb", "more/*.ipynb") for path in sorted(HERE.glob(pattern))}
NOTEBOOKS.pop("0-start", None)  # It has no code.
# The scoreboard fills in their tables.
PAGES = [path.relative_to(ROOT) for pattern in ("README.md", "docs/*.md") for path in ROOT.glob(pattern)]


def parameter_names(notebook: Path) -> set[str]:
    """Return the names that the notebook's cell of parameters assigns."""
    cells = json.loads(notebook.read_text(encoding="utf-8"))["cells"]
    trees = [ast.parse("".join(cell["source"])) for cell in cells if "parameters" in cell["metadata"].get("tags", [])]
    names = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Name)]
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}


def execute(notebook: Path, folder: Path, parameters: dict[str, object]) -> str | None:
    """Run a notebook into folder/done.ipynb, and what it writes into folder/output. Return its error, if any."""
    parameters = {name: value for name, value in parameters.items() if name in parameter_names(notebook)}
    (folder / "output").mkdir(parents=True)
    for page in PAGES:
        (folder / "output" / page).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / page, folder / "output" / page)
        os.utime(folder / "output" / page, (0, 0))  # `publish` knows by this time that a page was not filled in.
    os.environ["NOTEBOOK_OUTPUT"] = str(folder / "output")
    # Without this, a "python3" kernel that the user has registered for another environment would be taken.
    os.environ |= {"JUPYTER_DATA_DIR": str(folder), "IPYTHONDIR": str(folder)}
    config = Config(KernelManager={"transport": "ipc", "ip": f"{folder}/kernel"} if os.name == "posix" else {})
    options = {"kernel_name": "python3", "progress_bar": False, "config": config, "shutdown_kernel": "immediate"}
    try:
        done = papermill.execute_notebook(notebook, None, parameters, cwd=notebook.parent, **options)
    except papermill.PapermillExecutionError as error:
        return str(error)
    except DeadKernelError:
        return " its Python process died. The usual cause is a size that needs more memory than this machine has."
    nbformat.write(tidied(done, keep_parameters=bool(parameters.keys() - {"gpu"})), folder / "done.ipynb")
    return None


def tidied(notebook: nbformat.NotebookNode, keep_parameters: bool) -> nbformat.NotebookNode:
    """Drop timings and paths, so that the same results give the same file."""
    notebook.metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    if not keep_parameters:
        notebook.cells = [cell for cell in notebook.cells if "injected-parameters" not in cell.metadata.get("tags", [])]
    for cell in notebook.cells:
        hidden = cell.metadata.get("jupyter", {}).get("source_hidden")
        kept = {"tags": cell.metadata.get("tags"), "jupyter": hidden and {"source_hidden": True}}
        cell.metadata = {key: value for key, value in kept.items() if value}
    for count, cell in enumerate((cell for cell in notebook.cells if cell.cell_type == "code"), 1):
        for counted in (cell, *(output for output in cell.outputs if "execution_count" in output)):
            counted.execution_count = count
    return notebook


def publish(notebook: Path, folder: Path, into: Path | None) -> None:
    output = folder / "output"
    for file in output.rglob("*"):
        if file.is_file() and file.stat().st_mtime:
            replace(file, (into or ROOT) / file.relative_to(output))
    replace(folder / "done.ipynb", (into or HERE) / notebook.relative_to(HERE))


def replace(source: Path, target: Path) -> None:
    """Copy a file by atomic rename, so that the target is whole at every moment."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f"{target.name}.partial")
    try:
        shutil.copyfile(source, partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def run(notebooks: list[Path], parameters: dict[str, object], into: Path | None) -> list[str]:
    """Run and publish the notebooks, and return the names of those that failed."""
    say(f"running {', '.join(notebook.stem for notebook in notebooks)}")
    failed = []
    cores = os.cpu_count() or 1
    workers = min(len(notebooks), cores)
    # If each notebook's torch took every core, its threads would spend their time waiting for each other.
    os.environ.setdefault("OMP_NUM_THREADS", str(cores // workers))
    ignore_ctrl_c = functools.partial(signal.signal, signal.SIGINT, signal.SIG_IGN)
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(workers, initializer=ignore_ctrl_c) as pool:
        try:
            jobs = {pool.submit(execute, path, Path(scratch, path.stem), parameters): path for path in notebooks}
            for number, job in enumerate(as_completed(jobs), 1):
                notebook = jobs[job]
                if error := job.result():
                    say(f"{notebook.stem} failed:{error}")
                    failed.append(notebook.stem)
                else:
                    publish(notebook, Path(scratch, notebook.stem), into)
                    say(f"{notebook.stem}: done ({number} of {len(jobs)})")
        except BaseException:
            kill_workers_and_kernels()
            raise
    return failed


def kill_workers_and_kernels() -> None:
    """Ctrl-C does not reach a kernel, which has a session of its own, and a pool would finish its queue."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # A second Ctrl-C must not cut the cleaning up short.
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def assignment(text: str) -> tuple[str, object]:
    name, _, value = text.partition("=")
    try:
        return name, ast.literal_eval(value)
    except (SyntaxError, ValueError):
        raise argparse.ArgumentTypeError(f"{text} is not of the form seqlen=4096 or measure_here=True") from None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help=f"only these: {', '.join(NOTEBOOKS)}")
    parser.add_argument("--gpu", help="a folder of experiments/results; by default this card's, else the H100's")
    parser.add_argument(
        "--into",
        type=Path,
        default=os.environ.get("NOTEBOOK_OUTPUT"),
        help="write notebooks, figures and pages here, not into the checkout",
    )
    parser.add_argument(
        "--set", type=assignment, action="append", default=[], metavar="NAME=VALUE", help="change a parameter"
    )
    arguments = parser.parse_args()
    names = list(dict.fromkeys(Path(name).stem for name in arguments.names or NOTEBOOKS))
    if unknown := [name for name in names if name not in NOTEBOOKS]:
        parser.error(f"no notebook is called {', '.join(unknown)}. There are: {', '.join(NOTEBOOKS)}")
    if arguments.set and not arguments.into:
        parser.error("--set needs --into, so that the published figures keep their sizes")
    known = sorted({parameter for name in names for parameter in parameter_names(NOTEBOOKS[name])})
    if unknown := [name for name, _ in arguments.set if name not in known]:
        parser.error(f"no parameter is called {', '.join(unknown)}. These notebooks have: {', '.join(known)}")
    parameters = dict(arguments.set) | ({"gpu": arguments.gpu} if arguments.gpu else {})
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        failed = run([NOTEBOOKS[name] for name in names], parameters, arguments.into and arguments.into.resolve())
    except KeyboardInterrupt:
        say("Stopped. The notebooks that had not finished, and their figures, are as they were.")
        sys.exit(128 + signal.SIGINT)
    if failed:
        sys.exit(f"These notebooks failed, and they and their figures are as they were: {', '.join(failed)}")


if __name__ == "__main__":
    main()
