"""Random numbers from elementwise integer arithmetic: the same on any device, without cuRAND."""

import math

import numpy as np

# SplitMix64 (Steele, Lea and Flood, 2014): the counter's step, two rounds, and a last shift.
STEP = 0x9E3779B97F4A7C15
ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
LAST_SHIFT = 31
BITS = 23  # in a uniform draw; with more, the largest would round to 1 in float32


class Draws:
    def __init__(self, xp):
        self.xp, self.count = xp, 1

    def _two_uniforms(self, shape):
        xp, size, word = self.xp, math.prod(shape), np.uint64
        state = (xp.arange(size, dtype=word) + word(self.count)) * word(STEP)
        self.count += size
        for shift, factor in ROUNDS:
            state = (state ^ (state >> word(shift))) * word(factor)
        state = (state ^ (state >> word(LAST_SHIFT))).reshape(shape)
        for bits in (state >> word(64 - BITS), state & word(2**BITS - 1)):
            yield (bits.astype(xp.float32) + 0.5) * 2.0**-BITS

    def uniform(self, *shape):
        """Draw float32 values strictly between 0 and 1."""
        return next(self._two_uniforms(shape))

    def normal(self, *shape):
        """Draw standard normal float32 values, by Box and Muller's transform."""
        radius, angle = self._two_uniforms(shape)
        return self.xp.sqrt(-2 * self.xp.log(radius)) * self.xp.cos(2 * math.pi * angle)
