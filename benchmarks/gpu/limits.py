"""Time limits, and child processes whose failure costs only what they had yet to measure."""

import multiprocessing
import os
import signal
import traceback
import warnings
from contextlib import contextmanager

# Children are forked from a server that has imported these, which saves each several seconds.
# Neither starts CUDA, which could not be forked.
PRELOADED = ["benchmarks.gpu.machine", "torch"]
EXIT_SECONDS = 3  # for a killed process to give back the card's memory
FAILURE = "Failure"  # the column that says why a row is incomplete


class OutOfTimeError(BaseException):
    """Not an Exception, so that no library swallows it."""


@contextmanager
def time_limit(seconds):
    """Interrupt Python code that overruns. A call into a library runs to its end first."""

    def interrupt(*_):
        raise OutOfTimeError

    previous = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, max(seconds, 1e-3))  # zero would mean never
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def explain(error):
    """Print the traceback, and return a few words for a table."""
    traceback.print_exception(error)
    return f"{type(error).__name__}: {error}"[:120]


def _serve(pipe, job):
    os.dup2(2, 1)  # what libraries print must not land in the report
    warnings.simplefilter("ignore")  # peers and loose fits stop early on purpose
    try:
        for cells in job():
            pipe.send(cells)
    except Exception as error:
        pipe.send({FAILURE: explain(error)})
    pipe.send(None)


def in_child(job, limit, method="forkserver"):
    """Return the cells that `job()` yields in a process of its own within `limit` seconds."""
    multiprocessing.set_forkserver_preload(PRELOADED)
    context, found = multiprocessing.get_context(method), []
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=_serve, args=(theirs, job))
    try:
        with time_limit(limit), ours:
            with theirs:
                child.start()
            while (cells := ours.recv()) is not None:
                found.append(cells)
    except OutOfTimeError:
        found.append({FAILURE: f"stopped at its limit of {limit:.0f} s"})
    except (EOFError, OSError):
        if child.pid:
            child.join(EXIT_SECONDS)
        found.append({FAILURE: f"crashed with exit code {child.exitcode}"})
    finally:
        if child.pid:
            child.kill()
            child.join(EXIT_SECONDS)
    return found
