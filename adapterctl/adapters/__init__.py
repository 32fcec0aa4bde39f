"""One in-memory form for every adapter, with its readers and checks."""
