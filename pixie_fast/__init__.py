"""PixIE, a low-light image enhancer, on fused Triton kernels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import ops, reference
    from .enhancing.api import enhance
    from .model import (
        DPPB,
        MRPE,
        SCC,
        DenoisingBlock,
        LayerNormGDFN,
        LayerNormMDTA,
        NothingToFuseWarning,
        PixIE,
        fuse,
        fusion_report,
    )
    from .ops.routing import PortablePathWarning, backend
    from .reference import EncoderUnavailableError

__all__ = [
    "DPPB",
    "MRPE",
    "SCC",
    "DenoisingBlock",
    "EncoderUnavailableError",
    "LayerNormGDFN",
    "LayerNormMDTA",
    "NothingToFuseWarning",
    "PixIE",
    "PortablePathWarning",
    "backend",
    "enhance",
    "fuse",
    "fusion_report",
    "ops",
    "reference",
]
_HOMES = {  # the rest are in `model`
    "enhance": "enhancing.api",
    "backend": "ops.routing",
    "PortablePathWarning": "ops.routing",
    "EncoderUnavailableError": "reference",
}


def __getattr__(name: str) -> Any:
    """Imports a name when it is first used, so that `pixie-fast --help` does not wait for torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in ("ops", "reference"):
        return import_module(f"{__name__}.{name}")
    return globals().setdefault(name, getattr(import_module(f"{__name__}.{_HOMES.get(name, 'model')}"), name))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
