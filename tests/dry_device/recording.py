"""What a card would have been asked to do, from any thread."""

import sys
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.dry_device.bridge import Fault

# Enough frames to see past a backend's primitive and its helper, to the formula that called them.
_FRAMES = 4
_LAUNCHES = ("kernel", "library", "copy", "memset")

_logs = []
_bans = []


class Event(NamedTuple):
    """One request to a card."""

    kind: str  # "kernel", "library", "copy", "memset", "read", "upload" or "wait"
    name: str
    size: int  # elements for a kernel, bytes for a copy, memset, read or upload, otherwise 0
    card: int
    where: tuple[str, ...]  # logitfit's innermost frames, as "file:line"


@dataclass
class Log:
    """The events inside one `record()`, and their totals."""

    events: list[Event] = field(default_factory=list, repr=False)
    # The kernels that NVRTC would compile on a cold start, each as its options and source.
    kernels: set[str] = field(default_factory=set, repr=False)
    peak_bytes: int = 0  # the most device memory in use, above the level at entry
    peak_pinned_bytes: int = 0
    _change: dict = field(default_factory=lambda: {"device": 0, "pinned": 0}, repr=False)

    def of(self, *kinds):
        """Return the events of these kinds."""
        return [event for event in self.events if event.kind in kinds]

    @property
    def launches(self):
        """Kernels, library calls that do work, and copies and memsets on the device."""
        return len(self.of(*_LAUNCHES))

    @property
    def reads(self):
        """Copies from the device to the host."""
        return len(self.of("read"))

    @property
    def waits(self):
        """Times that the host waited for a stream, an event or a card, as most reads do."""
        return len(self.of("wait"))

    @property
    def uploads(self):
        """Copies from the host to the device."""
        return len(self.of("upload"))

    @property
    def uploaded_bytes(self):
        return sum(event.size for event in self.of("upload"))

    @property
    def traffic(self):
        """Elements that CuPy's kernels, CUB and Thrust went through. Libraries do not count."""
        return sum(event.size for event in self.of("kernel"))

    @property
    def cub_kernels(self):
        """Those of `kernels` that include CUB, and take about ten times as long to compile."""
        return {source for source in self.kernels if "cub::" in source}

    @property
    def cards(self):
        """The cards on which something was launched."""
        return {event.card for event in self.of(*_LAUNCHES)}


@contextmanager
def _pushed(stack, item):
    stack.append(item)
    try:
        yield item
    finally:
        stack[:] = [other for other in stack if other is not item]


def record():
    """Return a context manager that gives the `Log` of what happens inside it."""
    return _pushed(_logs, Log())


def forbid_reads():
    """Return a context manager inside which a copy from the device to the host raises `Fault`."""
    return _pushed(_bans, object())


def note(kind, name, size, card, source=None):
    """Add an event to the open logs."""
    if kind == "read" and _bans:
        raise Fault(f"The host read {size} bytes from the device, where reads are forbidden.")
    for log in _logs:
        log.events.append(Event(kind, name, size, card, _where()))
        if source:
            log.kernels.add(source)


def note_memory(space, change):
    """Tell the open logs that "device" or "pinned" memory was taken or given back."""
    for log in _logs:
        log._change[space] += change
        log.peak_bytes = max(log.peak_bytes, log._change["device"])
        log.peak_pinned_bytes = max(log.peak_pinned_bytes, log._change["pinned"])


def _where():
    frame, places = sys._getframe(), []
    while frame and len(places) < _FRAMES:
        if frame.f_globals.get("__name__", "").startswith("logitfit."):
            places.append(
                f"{frame.f_code.co_filename.rpartition('/logitfit/')[2]}:{frame.f_lineno}"
            )
        frame = frame.f_back
    return tuple(places)
