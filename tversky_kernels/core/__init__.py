"""The formulas, the plans, and the types that every other part passes around."""
