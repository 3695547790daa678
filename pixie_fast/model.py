"""The fast model, and `fuse`, which makes any reference module fast."""

import copy
import os
from typing import Any, Self, TypeVar, overload

from torch import Tensor, nn

from . import checkpoint, reference
from .blocks import DPPB, SCC, DenoisingBlock
from .portable import channels_last

Module = TypeVar("Module", bound=nn.Module)


class PixIE(reference.PixIE):
    """`reference.PixIE` on the fused ops: the same arguments, parameters and results."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        fuse_children(self)

    def forward(self, image: Tensor, tokens: Tensor | None = None) -> Tensor:
        self.check(image, tokens)
        return super().forward(channels_last(image), tokens)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Writes `config.json` and `model.safetensors`. The frozen encoder is named there, not stored."""
        checkpoint.save(folder, self.config, self.state_dict())

    @classmethod
    def from_pretrained(
        cls, source: str | os.PathLike[str] | None = None, *, revision: str | None = None, **overrides: Any
    ) -> Self:
        """Loads a folder or a Hub id, in fp32 and eval mode. `overrides` replace stored arguments, as `encoder=None`."""
        if source is None:
            raise FileNotFoundError("This release bundles no weights: pass a folder or a Hub id to from_pretrained")
        arguments, state = checkpoint.load(source, revision)
        model = cls(**arguments | overrides)
        try:
            model.load_state_dict(state)
        except RuntimeError as error:
            cause = str(error).splitlines()[1].strip()[:300]
            raise ValueError(f"The weights in {source} do not fit the model's arguments: {cause}") from error
        return model.eval()


FAST = {fast.__base__: fast for fast in (PixIE, DenoisingBlock, DPPB, SCC)}


@overload
def fuse(module: reference.PixIE) -> PixIE: ...  # type: ignore[overload-overlap]
@overload
def fuse(module: Module) -> Module: ...
def fuse(module: nn.Module) -> nn.Module:
    """A fast twin of `module` that shares its parameters, so an existing optimizer keeps working.

    `module` is a reference model or block, or any module that holds some. It is left as it was.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, got {type(module).__name__}")
    twin = copy.copy(module)
    vars(twin).update({name: copy.copy(value) for name, value in vars(twin).items() if isinstance(value, dict | set)})
    twin.__class__ = FAST.get(type(module), type(module))
    fuse_children(twin)
    return twin


def fuse_children(module: nn.Module) -> None:
    for name, child in module._modules.items():
        if child is not None and any(type(part) in FAST for part in child.modules()):
            module._modules[name] = fuse(child)
