"""Enhancing photos: from Python in `api`, and as files in `plan` and `run`."""
