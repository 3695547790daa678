"""What the user chose, checked before anything is loaded."""

from typing import NamedTuple


class Options(NamedTuple):
    overwrite: bool = False
    strip_gps: bool = False


def check_strength(strength: float) -> None:
    if not 0 <= strength <= 1:
        raise ValueError(f"strength must lie between 0 and 1, got {strength}")
