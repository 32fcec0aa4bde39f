"""Suites, scores, paired statistics and verdicts. Only `measuring` runs a model."""
