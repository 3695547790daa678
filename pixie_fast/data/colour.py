"""ICC profiles for the colour spaces that files name in other ways."""

import numpy as np

Chromaticities = tuple[float, ...]  # x and y of white, red, green and blue

D65, ILLUMINANT_C = (0.3127, 0.329), (0.31, 0.316)
SRGB = (*D65, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06)
ADOBE_RGB = (*D65, 0.64, 0.33, 0.21, 0.71, 0.15, 0.06)
P3, SMPTE_C = (0.68, 0.32, 0.265, 0.69, 0.15, 0.06), (*D65, 0.63, 0.34, 0.31, 0.595, 0.155, 0.07)
# By their code points in ITU-T H.273. Viewers show any other as sRGB, video's transfer curves included.
PRIMARIES = {
    4: (*ILLUMINANT_C, 0.67, 0.33, 0.21, 0.71, 0.14, 0.08),
    5: (*D65, 0.64, 0.33, 0.29, 0.6, 0.15, 0.06),
    6: SMPTE_C,
    7: SMPTE_C,
    8: (*ILLUMINANT_C, 0.681, 0.319, 0.243, 0.692, 0.145, 0.049),
    9: (*D65, 0.708, 0.292, 0.17, 0.797, 0.131, 0.046),
    11: (0.314, 0.351, *P3),
    12: (*D65, *P3),
    22: (*D65, 0.63, 0.34, 0.295, 0.605, 0.155, 0.077),
}
GAMMAS = {4: 2.2, 5: 2.8, 8: 1.0, 17: 2.6}


def profile(chromaticities: Chromaticities, gamma: float | None = None) -> bytes:
    """With no `gamma`, it has sRGB's curve."""
    import imagecodecs  # which the model's users may lack

    white, *primaries = ((*chromaticities[i : i + 2], 1.0) for i in range(0, 8, 2))
    x = np.linspace(0, 1, 1024)
    curve = np.where(x <= 0.04045, x / 12.92, ((x + 0.055) / 1.055) ** 2.4)
    return imagecodecs.cms_profile(
        "rgb",
        whitepoint=white,
        primaries=[value for primary in primaries for value in primary],
        gamma=gamma,
        transferfunction=None if gamma else (65535 * curve).round().astype(np.uint16),
    )


def from_code_points(primaries: int, transfer: int) -> bytes:
    """Empty for sRGB, which needs no profile."""
    if primaries not in PRIMARIES and transfer not in GAMMAS:
        return b""
    return profile(PRIMARIES.get(primaries, SRGB), GAMMAS.get(transfer))
