"""Merging with bitsandbytes weights: decoding them into the tile stream, and encoding it back."""
