"""Talk to a live vLLM server: prove what it serves, and change that."""
