"""Restormer's blocks in a model that someone else wrote. docs/restormer.md says how they are recognised."""
