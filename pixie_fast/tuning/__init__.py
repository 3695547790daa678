"""Finds a GPU's best launch settings: the blocks to time, the parity rule that they must meet, and the search."""
