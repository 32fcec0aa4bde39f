"""The data file: how each of a graph's weights is made from the merge, and written."""
