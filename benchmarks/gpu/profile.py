"""Where the card's time goes in a fit."""

from collections import defaultdict
from functools import partial

from benchmarks.gpu.problems import Problem
from benchmarks.gpu.tables import Job, Table
from benchmarks.timing import duration

WEIGHTS = {"medium": 5, "10-classes": 5, "wide-lasso": 5, "easy": 8, "1000-classes": 17}
MOST_KERNELS = 8  # listed by name, for each workload
NAME_LENGTH = 70  # a template's full name can fill a screen
COLUMNS = ["Workload or kernel", "Launches", "Time", "Share of the fit"]


def rows(title, wall, events):
    """Sum up events, each a name and its seconds on the card. A resident fit uses one stream."""

    def row(label, launches, seconds):
        cells = label, launches, duration(seconds), f"{seconds / wall:.0%}"
        return dict(zip(COLUMNS, cells, strict=True))

    kernels, copies = defaultdict(list), []
    for name, seconds in events:
        (copies if name.startswith(("Memcpy", "Memset")) else kernels[name]).append(seconds)
    ranked = sorted(kernels.items(), key=lambda kernel: -sum(kernel[1]))
    groups = [(f"`{name[:NAME_LENGTH]}`", times) for name, times in ranked[:MOST_KERNELS]]
    groups.append(("other kernels", [t for _, times in ranked[MOST_KERNELS:] for t in times]))
    yield row(f"**{title}**", len(events) - len(copies), wall)
    yield row("idle", "", max(0, wall - sum(seconds for _, seconds in events)))
    for label, times in [*groups, ("copies and fills", copies)]:
        yield row(label, len(times), sum(times))


def measure(name, options, _seconds):
    problem = Problem.named(name, options)
    machine, torch = problem.machine, problem.machine.torch()
    torch.cuda.synchronize()  # starts PyTorch's side of CUDA
    problem.fit()
    wall = machine.median(problem.fit)[0]
    kinds = torch.profiler.ProfilerActivity
    # It listens to the driver, so it sees CuPy's kernels too.
    with torch.profiler.profile(activities=[kinds.CPU, kinds.CUDA]) as profiler:
        machine.timed(problem.fit)
    events = [
        (event.name, event.time_range.elapsed_us() / 1e6)
        for event in profiler.events()
        if event.device_type == torch.autograd.DeviceType.CUDA
    ]
    if not events:
        raise RuntimeError("the profiler saw no kernels")
    yield from rows(f"{name}, {problem.shape}", wall, events)


def tables(options):
    if options.backend != "cupy":
        return [Table("Profile", "This needs a card.")]
    legend = "One resident fit. Its whole time is taken without the profiler, which slows launches."
    jobs = [Job(n, partial(measure, n), WEIGHTS[n]) for n in WEIGHTS if n in options.workloads]
    return [Table("Profile", legend, COLUMNS, jobs)]
