"""The record of which adapter is which: a database of rows, and a store of their files.

Three rules keep it whole, whatever is killed and whoever else is writing:

1. Writers take turns. Each change is one transaction, under one lock (`database`).
2. A blob is durable before its row is committed, and is seen to be there under that lock.
3. A row goes before its blob. Only `upkeep.collect` deletes blobs, under that lock.
"""
