"""Block sizes that the kernels and their callers must agree on. None of them affects a result."""

from adapterctl.merging.kernels.native import has_wide_vectors

LANES = 64 if has_wide_vectors() else 16
"""Columns of the product that are computed together. Fewer would leave the multipliers idle
while each sum waits for its last step, and more would not fit in the registers."""

ROW_BLOCK = 4
"""Rows of the product that are computed together."""

MASK_BITS = 64
"""Elements that are compared together when looking for corrections."""

STRIP = 2048
"""Elements of a quantised matrix that are worked on together."""
