"""The other exporter: torch.onnx, for every model that the builder lacks."""
