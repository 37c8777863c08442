"""The wheel, used from outside the checkout, and the README's example."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support.backends import needs_hopper

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run_from_wheel(tmp_path):
    project, site = tmp_path / "project", tmp_path / "site"
    shutil.copytree(ROOT / "src", project / "src", ignore=shutil.ignore_patterns("*.egg-info", "__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, project)
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=project, check=True, capture_output=True)
    with zipfile.ZipFile(next(project.glob("dist/*-py3-none-any.whl"))) as wheel:
        wheel.extractall(site)
    shipped, written = ({path.relative_to(top) for path in top.rglob("*.cu*")} for top in (site, ROOT / "src"))
    assert shipped == written != set()

    def run(code, **variables):
        environment = os.environ | {"PYTHONPATH": str(site), "FLASHTRIO_CACHE_DIR": str(tmp_path / "cache")} | variables
        code += f"\nassert flashtrio.__file__.startswith({str(site)!r})"
        return subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment, text=True)

    return run


def test_the_readmes_example_runs_on_a_cpu_without_triton_or_cuda(run_from_wheel):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)
    blocked = "import sys; sys.modules.update(triton=None, cuda=None)\n"
    printed = run_from_wheel(f"{blocked}{example}\nassert q.grad.isfinite().all()", CUDA_VISIBLE_DEVICES="")
    assert printed.startswith("forward: portable")
    assert "not v2: it needs the triton package" in printed


@needs_hopper
def test_v3_runs_with_no_compiler_on_the_path(run_from_wheel):
    code = """
import torch, flashtrio
from flashtrio.reference import exact_attention
x = torch.randn(2, 300, 2, 128, dtype=torch.float16, device="cuda", requires_grad=True)
outs = flashtrio.attention(x, x, x, version=3), exact_attention(x, x, x)
assert flashtrio.attention(x.detach()[:, :1], x.detach(), x.detach()).isfinite().all()  # decoding would need gcc
ours, exact = (torch.autograd.grad(out.sum(), x)[0].double() for out in outs)
print((outs[0] - outs[1]).abs().max().item(), ((ours - exact).norm() / exact.norm()).item())
"""
    out_error, gradient_error = map(float, run_from_wheel(code, PATH="", CC="gcc", CUDA_HOME="", CUDA_PATH="").split())
    assert out_error < 5e-3
    assert gradient_error < 5e-3
