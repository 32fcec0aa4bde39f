"""Sums of adapters, their best lower ranks, and adapters from the difference of two models."""
