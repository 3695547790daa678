"""PixIE, a low-light image enhancer, on fused Triton kernels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import ops, reference
    from .blocks import DPPB, MRPE, SCC, DenoisingBlock, LayerNormGDFN, LayerNormMDTA
    from .enhancing.api import enhance
    from .model import PixIE, fuse
    from .ops.dispatch import PortablePathWarning, backend
    from .reference import EncoderUnavailableError

__all__ = [
    "DPPB",
    "MRPE",
    "SCC",
    "DenoisingBlock",
    "EncoderUnavailableError",
    "LayerNormGDFN",
    "LayerNormMDTA",
    "PixIE",
    "PortablePathWarning",
    "backend",
    "enhance",
    "fuse",
    "ops",
    "reference",
]


def __getattr__(name: str) -> Any:
    """Imports a name when it is first used, so that `pixie-fast --help` does not wait for torch."""
    for home in ("blocks", "model", "ops.dispatch", "reference", "enhancing.api") if name in __all__ else ():
        module = import_module(f"{__name__}.{home}")  # which also binds `ops` and `reference` here
        if name in globals() or hasattr(module, name):
            return globals().setdefault(name, getattr(module, name, None))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
