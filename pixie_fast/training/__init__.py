"""Trains the fast model on pairs. docs/training.md describes a run."""
