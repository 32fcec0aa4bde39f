"""vLLM's LoRA slots. It allocates them all at its start, at one rank, on every linear layer."""

RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
"""The values that max_lora_rank may have."""

ON_A_GPU = 8
"""The most that a bundle asks for by default."""


def rank_for(rank: int) -> int | None:
    """The lowest of `RANKS` that holds it."""
    return next((allowed for allowed in RANKS if allowed >= rank), None)
