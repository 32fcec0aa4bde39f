"""The compiled inner loops. Get them through `native.kernel`; the other modules import numba."""
