"""Devices, precision, layout and errors: what every other layer may use."""
