"""Solvers. Each minimises an Objective and returns a Result that says why it stopped."""
