"""Devices, precision, layout and torch's private API: what every other layer may use."""
