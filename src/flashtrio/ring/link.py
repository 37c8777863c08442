"""All communication: passing tensors to the next rank, gathering them, and leaving a ring that has failed."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

HOST = torch.device("cpu")
# Gloo matches messages by tag, and these keep clear of a program's own. NCCL matches them by order.
UNSENT, TRAILER, RECEIPT, PAYLOAD = range(0x7210, 0x7214)

Arrival = Callable[[], list[Tensor]]


class Link:
    """This rank's place in a process group. Making one sends nothing."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        if not dist.is_available():
            raise RuntimeError("a ring needs torch.distributed, which this build of torch lacks")
        if not dist.is_initialized():
            raise RuntimeError("a ring needs a process group: call torch.distributed.init_process_group first")
        if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
            raise ValueError(f"group does not hold this rank, {dist.get_rank()}. Only its members may call")
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group must be a torch.distributed.ProcessGroup or None, got {type(group).__name__}")
        self.group = dist.distributed_c10d._get_default_group() if group is None else group
        self.rank, self.size = self.group.rank(), self.group.size()
        self.backends = dict(entry.split(":") for entry in dist.get_backend_config(group).split(","))  # by device type

    def wire(self, device: torch.device) -> torch.device:
        """Where tensors on `device` must lie to be sent. Gloo sends only host memory."""
        backend = self.backends.get(device.type)
        if backend is None and "cpu" not in self.backends:
            raise ValueError(f"the group's backends, {self.backends}, cannot send tensors on {device}")
        return HOST if backend in (None, "gloo") else device

    def pass_on(self, tensors: Sequence[Tensor]) -> Arrival:
        """Start to send these to the next rank. The result waits for the previous rank's, and returns them.

        Under NCCL it is the current stream that waits, and not the host.
        """
        if not tensors:
            return list
        device = tensors[0].device
        wire = self.wire(device)
        outgoing = [x.contiguous().to(wire) for x in tensors]
        incoming = [torch.empty(x.shape, dtype=x.dtype, device=wire) for x in tensors]
        messages = [
            dist.P2POp(post, x, group=self.group, group_peer=self._peer(offset), tag=PAYLOAD + index)
            for index, pair in enumerate(zip(outgoing, incoming, strict=True))
            for post, x, offset in zip((dist.isend, dist.irecv), pair, (1, -1), strict=True)
            if x.numel()
        ]
        works = dist.batch_isend_irecv(messages) if messages else []
        confirm = self._confirmation() if self.backends.get(wire.type) == "gloo" else None

        def arrival() -> list[Tensor]:
            if confirm:
                confirm()
            for work in works:
                work.wait()
            messages.clear()  # which have kept the outgoing memory from being reused
            return [x.to(device) for x in incoming]

        return arrival

    def _confirmation(self) -> Callable[[], None]:
        """A wait until the messages posted so far have arrived, both here and at the next rank.

        When a peer dies, gloo fails the messages that have not begun, but leaves one that is half sent to time out. So
        the wait is for single bytes that can only begin afterwards: a trailer, and the next rank's receipt for its own.
        """
        sent = self.group.send([_byte()], self._peer(1), TRAILER)
        trailer = self.group.recv([_byte()], self._peer(-1), TRAILER)
        receipt = self.group.recv([_byte()], self._peer(1), RECEIPT)

        def confirm() -> None:
            trailer.wait()
            for work in (receipt, sent, self.group.send([_byte()], self._peer(-1), RECEIPT)):
                work.wait()

        return confirm

    def gather(self, x: Tensor) -> list[Tensor]:
        """Every rank's `x`, which travels as bytes from where it lies."""
        if not x.numel():
            return [x] * self.size
        own = x.new_empty(x.numel()).view_as(x).copy_(x).view(-1).view(torch.uint8)
        gathered = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(gathered, own, self.group, async_op=True).wait()  # in line with the transfers, on NCCL's stream
        return [each.view(x.dtype).view(x.shape) for each in gathered]

    def gather_notes(self, note: bytes, near: object) -> list[bytes]:
        """Every rank's note, on the host. All have one length. `near` may be a tensor that tells this rank's GPU."""
        own = torch.frombuffer(bytearray(note), dtype=torch.uint8)
        if "cpu" in self.backends:
            notes = torch.stack(self.gather(own))
        else:
            index = near.get_device() if isinstance(near, Tensor) and near.is_cuda else torch.cuda.current_device()
            with torch.cuda.device(index), torch.cuda.stream(_side_stream(index)):
                notes = torch.stack(self.gather(own.cuda())).cpu()
        return [bytes(row) for row in notes.tolist()]

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        """A rank that fails in here has left messages unsent. It hangs up, so that the others fail too."""
        try:
            yield
        except BaseException as error:
            self._hang_up()
            error.add_note(
                f"Rank {self.rank} of {self.size} has left the ring, after a failure here or on another rank. "
                "The process group cannot be used again"
            )
            raise

    def _hang_up(self) -> None:
        if self.backends.get("cpu") == "gloo":
            # Gloo has no abort, but closes all of a group's connections when a wait on a live one times out.
            for offset in range(1, self.size):
                with contextlib.suppress(RuntimeError):
                    self.group.recv([_byte()], self._peer(offset), UNSENT).wait(timedelta(milliseconds=1))
        with contextlib.suppress(RuntimeError):
            self.group.abort()

    def _peer(self, offset: int) -> int:
        return (self.rank + offset) % self.size


def _byte() -> Tensor:
    return torch.zeros(1, dtype=torch.uint8, device=HOST)


@functools.cache
def _side_stream(device: int) -> torch.cuda.Stream:
    """With it the host waits for the group's earlier messages, but not for the kernels queued since."""
    return torch.cuda.Stream(device)
