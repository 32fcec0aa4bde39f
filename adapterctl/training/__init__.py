"""Size a run, train on one device, and try the result."""
