"""Run an exported folder in ONNX Runtime, beside its adapters attached in PyTorch."""
