"""Scores a model, or another method's outputs. docs/evaluation.md has the conventions."""
