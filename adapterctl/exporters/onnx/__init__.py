"""Export to ONNX: trace a graph once, without weights, and stream the weights in behind it."""

import os

# ONNX Runtime and onnxruntime-genai report to Microsoft unless this is set before they start.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
