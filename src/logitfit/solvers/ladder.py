"""The models of the Hessian that a problem can afford, from cheap and rough to dear and exact."""

from dataclasses import dataclass
from math import log

from logitfit.objective import Objective
from logitfit.objective.hessians import Diagonal, Hessian, PerClass, Shared
from logitfit.objective.joint import Joint
from logitfit.objective.low_rank import RANK, SKETCH_ROWS, LowRank

_LEAST_DRAWS = 10  # for each parameter of a sampled Hessian


@dataclass(frozen=True, slots=True)
class Rung:
    """A way to model the Hessian, with estimated seconds to build it and to take a step with it."""

    kind: type[Hessian]
    fraction: float
    build: float
    step: float
    rate: float  # by which each step is expected to multiply the gap

    def seconds(self, distance: float, builds: float = 1, gap: float = 1.0) -> float:
        """Estimate the time to build the model and then shrink a gap by exp(distance)."""
        # With the exact Hessian, convergence is quadratic.
        rate = (
            min(self.rate, gap + 1e-9) if self.kind is Joint and self.fraction == 1 else self.rate
        )
        return builds * self.build + self.step * max(1.0, distance / -log(rate))


def joint_rung(objective: Objective, fraction: float) -> Rung:
    """Describe the whole Hessian, from a fraction of the rows."""
    device, layout = objective.source.backend, objective.source.layout
    n_scores, width = objective.shape
    costs, size, one_pass = objective.backend.costs, n_scores * width, objective.pass_seconds()
    factoring = costs.factorisation * size**3 + 300 * costs.byte * size**2
    build = 30 * device.costs.call + fraction * layout.gram_seconds(device, n_scores) + factoring
    build += (0.6 if fraction == 1 else device.costs.sampling_passes) * one_pass
    build += (fraction < 1) * device.costs.sampling
    step = one_pass + 30 * costs.call + 60 * costs.byte * size**2
    if not objective.penalty.smooth:
        step += 300 * costs.call + 2 * factoring
    rate = 0.01 if fraction == 1 else max(0.01, 1.5 * size / (fraction * layout.n_rows))
    return Rung(Joint, fraction, build, step, min(rate, 0.5))


def affords_exact_hessian(objective: Objective) -> bool:
    """Say whether the whole Hessian of all rows costs no more than a slow fit without it would."""
    size = objective.shape[0] * objective.shape[1]
    affordable = joint_rung(objective, 1.0).build < 100 * objective.pass_seconds() + 0.2
    return affordable and size**2 < _most_entries(objective)


def _most_entries(objective: Objective) -> float:
    # A matrix has a few float64 copies while it is being put together.
    backend, source = objective.backend, objective.source
    beside_rows = (
        source.layout.nbytes(source.backend)
        if source.backend.on_host or backend is source.backend
        else 0
    )
    return max(backend.costs.spare_bytes, beside_rows) / 32


def ladder(objective: Objective) -> list[Rung]:
    """List the models that fit in memory, from the roughest to the best."""
    device, layout = objective.source.backend, objective.source.layout
    n_scores, width = objective.shape
    costs, size, one_pass = objective.backend.costs, n_scores * width, objective.pass_seconds()
    most_entries = _most_entries(objective)
    step = one_pass + 100 * costs.call + 1000 * costs.byte * size
    rungs = [
        Rung(Diagonal, 1.0, 2 * one_pass, step * (1 if objective.penalty.smooth else 1.5), 0.65)
    ]
    if objective.concentrated and objective.penalty.smooth and objective.penalty.all_ridged:
        build = 2 * one_pass + costs.multiply_add * RANK * (SKETCH_ROWS * width + 6 * RANK * size)
        solves = 20 * costs.call + 24 * costs.multiply_add * size * RANK
        rungs = [Rung(LowRank, 1.0, build + 100 * n_scores * costs.call, step + solves, 0.58)]
    if n_scores > 1 and objective.penalty.smooth:
        fraction = min(1.0, _LEAST_DRAWS * width / layout.n_rows)
        # More rows than the least are drawn if they cost only about a pass.
        gram, factoring = layout.gram_seconds(device, 1) + 1e-12, costs.factorisation * width**3
        if width**2 < most_entries:
            pooled = min(1.0, max(2 * fraction, 0.5 * one_pass / gram))
            build = 2 * one_pass + pooled * gram + 30 * factoring + 3000 * costs.byte * width**2
            solves = 12 * costs.multiply_add * size * width
            rungs.append(Rung(Shared, pooled, build, step + solves, 0.55))
        if size * width < most_entries:
            fraction = min(1.0, max(fraction, 1.5 * one_pass / (n_scores * gram)))
            each = (
                fraction * gram + factoring + 300 * costs.byte * width**2 + 80 * device.costs.call
            )
            solves = n_scores * (20 * costs.call + 60 * costs.byte * width**2)
            rungs.append(
                Rung(PerClass, fraction, 2 * one_pass + n_scores * each, step + solves, 0.4)
            )
    if objective.penalty.any_free and affords_exact_hessian(objective):
        rungs = []  # without a ridge, only the whole Hessian can vouch for an answer
    if size**2 < most_entries:
        fraction = _LEAST_DRAWS * size / layout.n_rows
        fraction = max(fraction, 0.3 * one_pass / (layout.gram_seconds(device, n_scores) + 1e-12))
        exact = joint_rung(objective, 1.0)
        while (
            fraction < 0.4
            and (sampled := joint_rung(objective, fraction)).build < 0.7 * exact.build
        ):
            rungs.append(sampled)
            fraction *= 3
        rungs.append(exact)
    return rungs


def first_rung(objective: Objective, rungs: list[Rung] | None = None) -> Rung:
    """Return the model with the least expected time for a whole fit."""
    return min(rungs or ladder(objective), key=lambda rung: rung.seconds(20, builds=2))
