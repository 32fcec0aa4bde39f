"""One exporter: onnxruntime-genai's model builder, for the decoders that it has."""
