"""Block sizes that the kernels and their callers must agree on. None of them affects a result."""

ROW_BLOCK = 4
"""Rows of the product that are computed together."""

MASK_BITS = 64
"""Elements that are compared together when looking for corrections."""

STRIP = 2048
"""Elements of a quantised matrix that are worked on together."""
