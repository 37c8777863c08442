"""Gloo ranks that start once and then run job after job. They meet through a file and talk over the loopback."""

import multiprocessing
import os
import pickle
import sys
import time
import traceback
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
PATIENCE = 300  # seconds for one job, which may have to compile kernels on a busy machine
GLOO_TIMEOUT = timedelta(hours=1)  # far longer, so that a hang cannot pass for an error
# Autograd imports the second. The fingerprint's tests fork from the same server, and import their own flashtrio.
PRELOADED = ["torch", "torch.fx.experimental.symbolic_shapes", "pytest"]

# One worker runs them all, so that the ranks start once.
ring_marks = [
    pytest.mark.skipif(
        sys.platform == "win32" or not (dist.is_available() and dist.is_gloo_available()), reason="needs gloo and fork"
    ),
    pytest.mark.xdist_group("ring"),
]


def start(target, *arguments):
    """A process forked from a server that has imported torch, once for all, and has never touched CUDA."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    process = context.Process(target=target, args=arguments)
    process.start()
    return process


class Ranks:
    def __init__(self, size, folder):
        self.size, self.folder, self.processes, self.pipes, self.starts = size, folder, [], [], 0

    def outcomes(self, job, *arguments, **options):
        """What `job` returned or raised on each rank, or None where the rank died."""
        if not self.processes:
            self._start()
        try:
            for pipe in self.pipes:  # by plain pickle, because torch's own way shares memory
                pipe.send_bytes(pickle.dumps((job, arguments, options)))
            deadline = time.monotonic() + PATIENCE
            return [self._outcome(rank, deadline) for rank in range(self.size)]
        except BaseException:
            self.close()
            raise

    def run(self, job, *arguments, **options):
        """What `job` returned on each rank."""
        outcomes = self.outcomes(job, *arguments, **options)
        if errors := [outcome for outcome in outcomes if outcome is None or isinstance(outcome, Exception)]:
            self.close()  # the next test gets a working group
            pytest.fail("\n".join("a rank died" if error is None else error.trace for error in errors))
        return outcomes

    def close(self):
        for process in self.processes:
            process.kill()
            process.join(PATIENCE)
        for pipe in self.pipes:
            pipe.close()
        self.processes, self.pipes = [], []

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()

    def _start(self):
        self.starts += 1
        for rank in range(self.size):
            ours, theirs = multiprocessing.Pipe()
            self.processes.append(start(_serve, rank, self.size, str(self.folder / f"store{self.starts}"), theirs))
            self.pipes.append(ours)
            theirs.close()

    def _outcome(self, rank, deadline):
        assert self.pipes[rank].poll(max(0, deadline - time.monotonic())), f"rank {rank} hangs"
        try:
            return pickle.loads(self.pipes[rank].recv_bytes())
        except (EOFError, ConnectionResetError):
            return None


def _serve(rank, size, store, pipe):
    """A rank outlives its errors, so that it is never its exit that frees another."""
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(store, size), rank=rank, world_size=size, timeout=GLOO_TIMEOUT)
    while True:
        job, arguments, options = pickle.loads(pipe.recv_bytes())
        try:
            outcome = job(*arguments, **options)
        except Exception as error:
            outcome, error.trace = error, f"rank {rank}: {traceback.format_exc()}"
        pipe.send_bytes(pickle.dumps(outcome))
