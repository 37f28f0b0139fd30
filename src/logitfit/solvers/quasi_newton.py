"""L-BFGS steps that start from a model of the Hessian, and mend its errors as they go."""

from collections.abc import Callable
from math import inf

from logitfit.backends import Array
from logitfit.objective import Objective, Point
from logitfit.objective.hessians import Diagonal, Hessian
from logitfit.penalty import clip
from logitfit.solvers.certificate import ridge_bound
from logitfit.solvers.line_search import Step

_MEMORY = 10


class Memory:
    """Recent steps s, and the changes y = H s that they made in the gradient.

    This is the compact form of Byrd, Nocedal and Schnabel: a few matrix products in place of the
    two-loop recursion, with R the triangle of the products s_i . y_j for which i is no newer than
    j.
    """

    def __init__(self, objective: Objective) -> None:
        self.backend = objective.backend
        self.size = objective.shape[0] * objective.shape[1]
        self.count = 0

    def clear(self) -> None:
        """Forget everything."""
        self.count = 0

    def remember(self, s: Array, y: Array) -> None:
        """Learn the curvature along a step."""
        backend, xp = self.backend, self.backend.xp
        if not self.count:
            shape = (2, _MEMORY, self.size)
            self.pairs = xp.empty(shape, dtype=xp.float64, device=backend.device)
            self.r_inverse = backend.full((_MEMORY, _MEMORY), 0)
            self.curvatures = backend.full(_MEMORY, 0)
        slot, r_inverse = self.count % _MEMORY, self.r_inverse
        self.count += 1
        used = min(self.count, _MEMORY)
        self.pairs[0, slot, :], self.pairs[1, slot, :] = xp.reshape(s, (-1,)), xp.reshape(y, (-1,))
        products = self.pairs[0, :used, :] @ self.pairs[1, slot, :]
        self.curvatures[slot] = products[slot]
        # Convexity makes s . y positive. Where rounding does not, the pair is given no weight.
        self.newest_inverse = inverse = xp.where(products[slot] > 0, 1.0 / products[slot], 0.0)
        r_inverse[slot, :] = 0.0
        r_inverse[:used, slot] = (r_inverse[:used, :used] @ products) * -inverse
        r_inverse[slot, slot] = inverse

    def solve(self, initial: Callable[[Array], Array], gradient: Array) -> tuple[Array, Array]:
        """Apply `initial`, and the inverse Hessian that the pairs make of it.

        `initial` takes a stack of vectors.
        """
        if not self.count:
            plain = initial(gradient[None, ...])[0, ...]
            return plain, plain
        xp, used, shape = self.backend.xp, min(self.count, _MEMORY), gradient.shape
        s = self.pairs[0, :used, :]
        y = self.pairs[1, :used, :]
        r_inverse = self.r_inverse[:used, :used]
        flat, newest = xp.reshape(gradient, (-1,)), y[(self.count - 1) % _MEMORY, :]
        shares = r_inverse @ (s @ flat)
        solved = initial(xp.reshape(xp.concat([flat, flat - shares @ y, newest]), (3, *shape)))
        plain, solved = solved[0, ...], xp.reshape(solved, (3, -1))
        size = self.newest_inverse * (newest @ solved[2, :])
        rest = solved[1, :] / xp.where(size > 0, size, 1.0)
        return plain, xp.reshape(
            rest + ((self.curvatures[:used] * shares - y @ rest) @ r_inverse) @ s, shape
        )


def _ridge_bound(objective: Objective, hessian: Hessian, steepest: Array) -> list[Array]:
    """Return the ridge's bound, if there is one. `steepest` is in centred coordinates."""
    means = None if hessian.means is hessian.centre else hessian.means - hessian.centre
    return ridge_bound(objective, steepest, means, hessian.totals)


def propose(
    objective: Objective, hessian: Hessian, memory: Memory, point: Point, *, bounded: bool
) -> Step:
    """Return the step to the least point of the model of a smooth objective."""
    backend, gradient = objective.backend, point.gradient
    plain, mended = memory.solve(hessian.solve, gradient)
    bound = _ridge_bound(objective, hessian, hessian.centred(gradient)) if bounded else []
    scalars = backend.read(backend.dot(gradient, plain), backend.dot(gradient, mended), *bound)
    by_plain, by_mended, bound_value = [*scalars, inf][:3]
    if not by_mended > 0:
        mended, by_mended = plain, by_plain
    return Step(-mended, -by_mended, 0.5 * max(by_plain, by_mended), bound_value, plain=plain)


def propose_on_face(objective: Objective, hessian: Diagonal, memory: Memory, point: Point) -> Step:
    """Return a step for a lasso term or bounds. The memory is in centred coordinates.

    Entries that a plain diagonal step would carry to zero or to a bound go there. The others take
    the L-BFGS step, cut off where the penalty stops being smooth.
    """
    backend, xp, penalty = objective.backend, objective.backend.xp, objective.penalty
    gradient = hessian.centred(point.gradient)
    steepest = penalty.steepest(point.theta, gradient)
    movable, low, high = penalty.face(point.theta, steepest)
    low, high = low - point.theta, high - point.theta
    wished = -steepest / hessian.diagonal
    plain = clip(backend, wished, low, high)
    steps = [plain]
    if memory.count:
        free = xp.astype(movable & (plain == wished), xp.float64)
        inverse = free / hessian.diagonal
        mended = plain - free * (plain + memory.solve(lambda v: v * inverse, steepest * free)[1])
        # Cutting off can turn a step uphill. A shorter one is cut less.
        steps = [clip(backend, mended, low, high), clip(backend, 0.25 * mended, low, high), plain]
    slopes = [backend.dot(vector, step) for step in steps for vector in (steepest, gradient)]
    scalars = [*backend.read(*slopes, *_ridge_bound(objective, hessian, steepest)), inf]
    totals, smooth = scalars[0 : len(slopes) : 2], scalars[1 : len(slopes) : 2]
    first = next((i for i, slope in enumerate(totals) if slope < 0.01 * totals[-1]), -1)
    direction, predicted = hessian.uncentred(steps[first]), -0.5 * min(totals)
    return Step(
        direction, totals[first], predicted, scalars[len(slopes)], totals[first] - smooth[first]
    )
