"""Pictures, pairs of them and whole files: what the applications share."""
