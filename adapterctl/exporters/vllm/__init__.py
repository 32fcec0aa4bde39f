"""A folder that `vllm serve` starts from: many adapters, one base."""
