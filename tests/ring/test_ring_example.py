"""The example, under torchrun."""

import os
import re
import signal
from pathlib import Path

import pytest
from support.ring_ranks import LOOPBACK, PATIENCE, ring_marks, start

pytestmark = ring_marks
EXAMPLE = Path(__file__).parents[2] / "examples/ring.py"


def torchrun(size, folder):
    """torchrun's own entry point. It forks its workers, which saves each the import of torch."""
    from torch.distributed.run import main

    os.setsid()
    os.environ.update(LOOPBACK, TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1", OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    os.dup2(os.open(folder / "printed", os.O_WRONLY | os.O_CREAT), 1)
    launch = ["--nproc-per-node", size, "--start-method=fork", "--run-path", "--log-dir", folder / "logs"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--rdzv-endpoint", folder / "agents"]
    options = ["--cpu", "--seqlen=64", "--steps=3", "--init-method", (folder / "ranks").as_uri()]
    main([str(word) for word in (*launch, *meeting, "--local-addr=127.0.0.1", EXAMPLE, *options)])


def losses(size, folder):
    """The mean and the last token's, step after step."""
    folder.mkdir()
    agent = start(torchrun, size, folder)
    agent.join(PATIENCE)
    if agent.is_alive():
        os.killpg(agent.pid, signal.SIGKILL)
    assert agent.exitcode == 0
    return [float(number) for number in re.findall(r"\d+\.\d+", (folder / "printed").read_text())]


def test_the_example_learns_the_same_on_two_ranks_as_on_one(tmp_path):
    alone, ring = (losses(size, tmp_path / str(size)) for size in (1, 2))
    assert len(ring) == 6
    assert ring[0] > ring[2] > ring[4]
    assert ring == pytest.approx(alone, abs=1e-4)
