"""The merge: a plan, a stream of tiles, and the data that undoes it."""
