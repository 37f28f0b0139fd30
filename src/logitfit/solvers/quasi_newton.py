"""L-BFGS, which corrects a model of the Hessian, its preconditioner, by what recent steps show."""

from collections.abc import Callable

from logitfit.backends import Array
from logitfit.objective import Objective

_MEMORY = 10  # pairs that are kept: the customary number, as in L-BFGS-B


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
