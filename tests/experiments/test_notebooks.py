"""The notebooks: their links, a run of all of them at other sizes, and what an edit or Ctrl-C leaves on disk."""

import json
import os
import re
import runpy
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from itertools import pairwise
from pathlib import Path

import pandas as pd
import pytest
from support.backends import needs_package

from experiments.harness import store
from experiments.report.claims import load_claims
from flashtrio.api.platform import installed

ROOT = Path(__file__).parents[2]
NOTEBOOKS = {path.stem: path for pattern in ("*.ipynb", "more/*.ipynb") for path in ROOT.glob(f"notebooks/{pattern}")}
# No notebook has these as its defaults, and the blocks do not divide the demo's length.
SIZES = {"batch": 3, "heads": 5, "seqlen": 3072, "head_dim": 32, "demo_seqlen": 80, "demo_head_dim": 32}
SIZES |= {"block_q": 32, "block_k": 48, "sparse_block": 32, "scale_block": 32, "sms": 108, "warps": 2}
GENERATED = re.compile(r"(<!-- ([\w-]+) -->\n)(.*?)(<!-- /\2 -->)", re.DOTALL)

pytestmark = needs_package(installed("papermill"), "needs papermill")
shares_the_run = pytest.mark.xdist_group("notebooks")


def cells(notebook, kind):
    return [cell for cell in json.loads(notebook.read_text("utf-8"))["cells"] if cell["cell_type"] == kind]


def prose(notebook):
    return "\n".join("".join(cell["source"]) for cell in cells(notebook, "markdown"))


def printed(notebook):
    outputs = [output for cell in cells(notebook, "code") for output in cell["outputs"]]
    return "\n".join("".join(each.get("text") or each.get("data", {}).get("text/markdown", "")) for each in outputs)


def links(text):
    return re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", text)


def broken_links(text, notebook):
    broken = []
    for path, anchor in links(text):
        target = (notebook.parent / path).resolve() if path else notebook
        if not target.is_file() or ROOT not in target.parents:
            broken.append(path)
        elif anchor:
            page = prose(target) if target.suffix == ".ipynb" else target.read_text("utf-8")
            headings = [re.sub(r"[^\w -]", "", each.lower()) for each in re.findall(r"^#+ (.*)", page, re.MULTILINE)]
            if re.sub(r"[^\w-]", "", anchor.lower()) not in [each.replace(" ", "-") for each in headings]:
                broken.append(f"{path}#{anchor}")
    return broken


def files(folder):
    found = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder).as_posix(): path.stat().st_mtime_ns for path in found}


def copy_of_the_checkout(folder):
    """The copy's generated tables are empty, so that a table which no notebook fills in shows."""
    for name in ("docs", "experiments", "figures", "notebooks", "papers", "src"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("scratch", ".*"))
    shutil.copy(ROOT / "README.md", folder)
    for page in (folder / "README.md", *folder.glob("docs/*.md")):
        page.write_text(GENERATED.sub(r"\1\4", page.read_text("utf-8")), "utf-8")
    return folder


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    """Each notebook takes seconds just to start, so all tests share one run."""
    checkout = copy_of_the_checkout(tmp_path_factory.mktemp("checkout"))
    into = tmp_path_factory.mktemp("output")
    before = files(checkout)
    sizes = [f"--set={name}={size}" for name, size in SIZES.items()]
    command = [sys.executable, checkout / "notebooks/run.py", "--gpu", store.DEFAULT_GPU, "--into", into, *sizes]
    subprocess.run(command, check=True)
    assert files(checkout) == before
    return into


def executed(output, name):
    return output / NOTEBOOKS[name].relative_to(ROOT / "notebooks")


@shares_the_run
def test_the_notebooks_draw_every_figure(output):
    assert files(ROOT / "figures").keys() - files(output / "figures").keys() == set()


@shares_the_run
def test_the_notebooks_fill_the_pages(output):
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        if sections := [name for _, name, _, _ in GENERATED.findall(page.read_text("utf-8"))]:
            filled = GENERATED.findall((output / page.relative_to(ROOT)).read_text("utf-8"))
            assert [name for _, name, text, _ in filled if text.strip()] == sections
    board = pd.read_csv(output / "figures/scoreboard.csv").fillna("")
    assert board.id.tolist() == [claim.id for claim in load_claims()]
    lines = (output / "docs/results.md").read_text("utf-8").splitlines()
    for row in board.itertuples():
        parts = row.claim.partition(": ")[2], row.ours, f"**{row.verdict}**"
        assert any(all(part in line for part in parts) for line in lines), row.id


@shares_the_run
@pytest.mark.parametrize("name", ["v1", "v2", "v3"])
def test_each_papers_notebook_runs_at_other_sizes(output, name):
    """The notebook's own assertions hold its results to float64. Its words must follow the sizes too."""
    assert re.search(r"\b3,?072\b", printed(executed(output, name)))


@shares_the_run
def test_no_output_has_a_warning_a_broken_link_or_a_nan(output):
    for name in NOTEBOOKS.keys() - {"0-start"}:
        notebook = executed(output, name)
        assert not [
            each for cell in cells(notebook, "code") for each in cell["outputs"] if each.get("name") == "stderr"
        ]
        words = re.sub(r"```.*?```", "", printed(notebook), flags=re.DOTALL)
        assert not broken_links(words, NOTEBOOKS[name])
        assert not re.search(r".*\bnanx?\b.*", words)


@pytest.mark.parametrize("name", sorted(NOTEBOOKS))
def test_the_links_resolve_inside_the_lab(name):
    assert not broken_links(prose(NOTEBOOKS[name]), NOTEBOOKS[name])


def test_the_lab_opens_on_a_start_page_that_gives_the_reading_order():
    from traitlets.config import Config

    lab = runpy.run_path(str(ROOT / ".jupyter/lab_config.py"), {"get_config": Config})["c"]
    assert Path(lab.ServerApp.root_dir) == ROOT
    start = ROOT / lab.LabApp.default_url.removeprefix("/lab/tree/")
    course, further = (
        list(dict.fromkeys(Path(path).stem for path, _ in links(part) if path.endswith(".ipynb")))
        for part in prose(start).partition("## How to use them")[0].split("## Then choose by interest")
    )
    assert course[:4] == ["primer", "v1", "v2", "v3"]
    assert {start.stem, *course, *further} == NOTEBOOKS.keys()
    for name, following in (*pairwise([start.stem, *course]), *pairwise(further)):
        (path, _), *_ = links(prose(NOTEBOOKS[name]).partition("**Next: ")[2])
        assert Path(path).stem == following


def test_a_cell_that_is_run_by_hand_writes_no_file(tmp_path):
    """The scoreboard is the one notebook that makes all three kinds of file: a figure, a table and pages."""
    checkout = copy_of_the_checkout(tmp_path)
    before = files(checkout)
    code = "\n".join("".join(cell["source"]) for cell in cells(NOTEBOOKS["scoreboard"], "code"))
    script = f"from IPython.display import display\n{code}"
    environment = {name: value for name, value in os.environ.items() if name != "NOTEBOOK_OUTPUT"}
    subprocess.run([sys.executable, "-c", script], cwd=checkout / "notebooks/more", env=environment, check=True)
    assert files(checkout) == before


def write_notebook(folder, name, code):
    """Write a notebook that draws the figure `name`, and then runs `code`. An older figure is already published."""
    import nbformat

    draw = f"""
import os, pathlib, time
figures = pathlib.Path(os.environ["NOTEBOOK_OUTPUT"], "figures")
figures.mkdir()
(figures / "{name}.png").write_text("new")
"""
    metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(draw + code)], metadata=metadata)
    nbformat.write(notebook, folder / f"notebooks/{name}.ipynb")
    (folder / f"figures/{name}.png").write_text("old")


@pytest.fixture
def runner(tmp_path):
    """The command that runs the notebooks of an otherwise empty checkout."""
    (tmp_path / "figures").mkdir()
    (tmp_path / "notebooks").mkdir()
    return [sys.executable, shutil.copy(ROOT / "notebooks/run.py", tmp_path / "notebooks")]


@pytest.mark.skipif(os.name != "posix", reason="needs process groups")
def test_ctrl_c_stops_the_run_and_leaves_every_file_whole(tmp_path, runner):
    import psutil

    started = tmp_path / "started"
    write_notebook(tmp_path, "slow", f"pathlib.Path({str(started)!r}).touch()\ntime.sleep(90)")
    before = files(tmp_path)
    heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # A shell's background jobs ignore it.
    run = psutil.Popen(runner, start_new_session=True, preexec_fn=heed_ctrl_c, stderr=subprocess.PIPE, text=True)
    deadline = time.monotonic() + 120
    while not started.exists() and run.poll() is None and time.monotonic() < deadline:
        time.sleep(0.05)
    children = run.children(recursive=True)
    os.killpg(run.pid, signal.SIGINT)  # A terminal sends Ctrl-C to the whole group.
    _, said = run.communicate(timeout=60)
    started.unlink()
    assert run.returncode == 130 and "Stopped" in said and "Traceback" not in said
    assert files(tmp_path) == before
    _, left = psutil.wait_procs(children, timeout=0.5)
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in left)


def test_a_notebook_that_fails_keeps_its_figures_and_does_not_stop_the_others(tmp_path, runner):
    write_notebook(tmp_path, "bad", "raise ValueError('a silly size')")
    write_notebook(tmp_path, "good", "")
    run = subprocess.run(runner, capture_output=True, text=True)
    assert run.returncode == 1 and "a silly size" in run.stderr
    assert {path.name: path.read_text() for path in tmp_path.glob("figures/*")} == {"bad.png": "old", "good.png": "new"}


@pytest.mark.parametrize(
    ("arguments", "error"),
    [(["--set=seqlen=64"], "--set needs --into"), (["--set=seqln=64", "--into=out"], "no parameter is called seqln")],
)
def test_a_size_that_would_be_ignored_or_published_is_refused(tmp_path, runner, arguments, error):
    shutil.copy(NOTEBOOKS["primer"], tmp_path / "notebooks")
    run = subprocess.run([*runner, *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 2 and error in run.stderr


def test_rivals_decline_a_case_without_warnings(monkeypatch, recwarn):
    import torch
    from torch.nn.attention import SDPBackend

    from experiments.__main__ import hide_refusals
    from experiments.harness.baselines import sdpa

    def warnings_of_a_refusal():
        recwarn.clear()
        q = torch.zeros(1, 4, 1, 8)
        with pytest.raises(RuntimeError, match="No available kernel"):
            sdpa(SDPBackend.FLASH_ATTENTION, q, q, q, dropout_p=0.1)  # The CPU's kernel has no dropout.
        return len(recwarn)

    monkeypatch.setenv("PYTHONWARNINGS", "ignore::FutureWarning")
    assert warnings_of_a_refusal()
    hide_refusals()
    assert not warnings_of_a_refusal()
    assert os.environ["PYTHONWARNINGS"].startswith(f"ignore::FutureWarning,ignore::UserWarning:{sdpa.__module__}")
