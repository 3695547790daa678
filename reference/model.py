"""The whole of PixIE (figure 3): denoising from fine to coarse, prompted pixel blocks at three scales, and fusion."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from einops import repeat
from torch import Tensor, nn

from .denoiser import DenoisingBlock
from .encoder import DINOV3, Encoder
from .functional import PATCH
from .layers import conv
from .pixel_blocks import DPPB, MRPE, PROMPT_DIM
from .sizes import is_symbolic, opaque

SCALES = 3
DENOISING_BLOCKS = 2
PIXEL_BLOCKS = 4
MULTIPLE = PATCH * 2 ** (SCALES - 1)  # a whole number of patches at the coarsest scale


@dataclass(frozen=True)
class Config:
    """The arguments of `PixIE`."""

    width: int
    attn_dim: int
    encoder: str | None
    max_prompt_tokens: int | None
    token_dim: int
    denoise: bool
    mrpe: bool
    dppb: bool
    prompted: bool
    continuous: bool
    attention: bool
    encoder_revision: str | None = None

    def __post_init__(self) -> None:
        for name, kind in Config.__annotations__.items():
            value = getattr(self, name)
            if not isinstance(value, kind):
                raise TypeError(f"{name} must be {getattr(kind, '__name__', kind)}, got {value!r}")
            if kind is not bool and isinstance(value, int) and value < 1:
                raise ValueError(f"{name} must be positive, got {value}")
        if self.width % 8:
            raise ValueError(f"width must be a multiple of 8, got {self.width}")

    @property
    def uses_tokens(self) -> bool:
        return self.dppb and self.prompted


class Down(nn.Conv2d):
    """Half the resolution, twice the channels."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels // 2, 3, padding=1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return shuffle(super().forward(x), -2)


class Up(nn.Conv2d):
    """Back to full resolution."""

    def __init__(self, inputs: int, outputs: int, factor: int) -> None:
        super().__init__(inputs, outputs * factor**2, 3, padding=1, bias=False)
        self.factor = factor
        with torch.no_grad():  # ICNR: every sub-pixel position starts with the same filter
            self.weight.copy_(repeat(self.weight[:outputs], "c ... -> (c pixel) ...", pixel=factor**2))

    def forward(self, x: Tensor) -> Tensor:
        return shuffle(super().forward(x), self.factor)


class Scale(nn.Module):
    """Level `s` of the pyramid, at 1 / 2^s of the resolution."""

    def __init__(self, s: int, config: Config) -> None:
        super().__init__()
        channels = config.width * 2**s
        depth = DENOISING_BLOCKS if config.denoise else 0
        self.down = nn.ModuleList(Down(channels // 2) for _ in range(depth + 1 if s else 0))
        self.merge = nn.ModuleList(conv(2 * channels, channels, 1) for _ in range(depth if s else 0))
        self.denoise = nn.ModuleList(DenoisingBlock(channels, heads=2**s) for _ in range(depth))
        self.embed = MRPE(channels) if config.mrpe else conv(channels, channels, 1, bias=True)
        self.blocks = nn.ModuleList(
            DPPB(channels, config.attn_dim, config.continuous, config.attention)
            for _ in range(PIXEL_BLOCKS if config.dppb else 0)
        )
        self.up = Up(channels, config.width, 2**s) if s else nn.Identity()

    def stream(self, finer: list[Tensor]) -> list[Tensor]:
        """Equations 1 and 2: this level's denoising stream from the finer level's (at level 0, from the stem)."""
        stream = [self.down[0](finer[0]) if self.down else finer[0]]
        for k, block in enumerate(self.denoise):
            x = block(stream[-1])
            if self.down:
                x = self.merge[k](torch.cat([x, self.down[k + 1](finer[k + 1])], dim=1))
            stream.append(x)
        return stream

    def forward(self, denoised: Tensor, prompt: Tensor | None) -> Tensor:
        """The refined features, at full resolution."""
        x = self.embed(denoised)
        for block in self.blocks:
            x = block(x, prompt)
        return self.up(x)


class Fusion(nn.Module):
    """The residual, from the refined features of all scales."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1 = conv(SCALES * width, 2 * width, 3, bias=True)
        self.conv2 = conv(2 * width, 3, 3, bias=True)

    def forward(self, features: list[Tensor]) -> Tensor:
        return self.conv2(F.gelu(self.conv1(torch.cat(features, dim=1))))


class PixIE(nn.Module):
    """Enhances RGB images in [0, 1], `[B, 3, H, W]`, of any size. The output is not clamped.

    Args:
        width: Channels at the finest scale; a multiple of 8.
        attn_dim: Channels of SCC's tokens.
        encoder: The timm name of the frozen encoder. With None, the caller passes `tokens`.
        max_prompt_tokens: The encoder's input is scaled down to at most this many tokens. None lifts the limit.
        token_dim: Channels of `tokens` when there is no encoder.
        denoise: False removes the denoising blocks.
        mrpe: False embeds with a 1 x 1 convolution.
        dppb: False removes the pixel blocks, and with them the encoder.
        prompted: False puts a learned constant in place of the prompt, and needs no encoder.
        continuous: False holds the modulation constant over each patch.
        attention: False removes SCC from the pixel blocks.
        encoder_revision: The commit of the encoder's Hub repository. `config` has the one that was loaded.
    """

    def __init__(
        self,
        *,
        width: int = 32,
        attn_dim: int = 16,
        encoder: str | None = DINOV3,
        max_prompt_tokens: int | None = 8192,
        token_dim: int = 1536,
        denoise: bool = True,
        mrpe: bool = True,
        dppb: bool = True,
        prompted: bool = True,
        continuous: bool = True,
        attention: bool = True,
        encoder_revision: str | None = None,
    ) -> None:
        super().__init__()
        ablations = denoise, mrpe, dppb, prompted, continuous, attention
        config = Config(width, attn_dim, encoder, max_prompt_tokens, token_dim, *ablations, encoder_revision)
        self.encoder: Encoder | None = None
        if config.uses_tokens and encoder is not None:
            self.encoder = Encoder(encoder, max_prompt_tokens, revision=encoder_revision)
            config = replace(config, token_dim=self.encoder.dim, encoder_revision=self.encoder.revision)
        self.config = config
        if config.uses_tokens:
            self.prompt = conv(self.config.token_dim, PROMPT_DIM, 1, bias=True)
        elif dppb:
            self.constant_prompt = nn.Parameter(torch.randn(1, PROMPT_DIM, 1, 1))
        self.stem = conv(3, width, 3)
        self.scales = nn.ModuleList(Scale(s, config) for s in range(SCALES))
        self.fusion = Fusion(width)

    def forward(self, image: Tensor, tokens: Tensor | None = None) -> Tensor:
        """`tokens`, `[B, token_dim, h, w]` on any grid, stand in for the encoder's."""
        self.check(image, tokens)
        padded = pad(image)
        if tokens is None and self.encoder is not None:
            tokens = self.encoder(padded)
        stream, features = [self.stem(padded)], []
        for scale, prompt in zip(self.scales, self.prompts(padded, tokens), strict=True):
            stream = scale.stream(stream)  # type: ignore[operator]
            features.append(scale(stream[-1], prompt))
        return image + cropped(self.fusion(features), image)

    def prompts(self, padded: Tensor, tokens: Tensor | None) -> list[Tensor | None]:
        """The prompt on each scale's patch grid."""
        grids = patch_grids(padded)
        if tokens is not None:
            return [F.silu(self.prompt(resize(tokens, grid))) for grid in grids]
        if self.config.dppb:
            return [F.silu(self.constant_prompt).expand(padded.shape[0], -1, *grid) for grid in grids]
        return [None] * SCALES

    def check(self, image: Tensor, tokens: Tensor | None) -> None:
        """Refuses arguments that do not fit this model, by name."""
        weight: Tensor | None = dict(self.stem.named_parameters(recurse=False)).get("weight")
        if weight is None or type(weight) is not nn.Parameter or "forward" in self.stem.__dict__:
            weight = image  # a wrapped stem may move or cast when it is called
        for name, tensor in [("image", image)] + ([] if tokens is None else [("tokens", tokens)]):
            if not isinstance(tensor, Tensor):
                raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
            if tensor.device != weight.device:
                raise ValueError(f"{name} is on {tensor.device}, but the model is on {weight.device}")
            if not tensor.is_floating_point():
                raise TypeError(f"{name} must be floating-point, got {tensor.dtype}")
            if tensor.dtype != weight.dtype and autocast_dtype(tensor) is None:
                raise TypeError(f"{name} is {tensor.dtype}, but the model is {weight.dtype}")
        if image.dim() != 4 or image.shape[1] != 3 or image.shape[2] < 1 or image.shape[3] < 1:
            raise ValueError(f"image must be [B, 3, H, W] with at least one pixel, got {list(image.shape)}")
        if tokens is None:
            if self.config.uses_tokens and self.encoder is None:
                raise ValueError("tokens must be given: this model was built with encoder=None")
        elif not self.config.uses_tokens:
            raise ValueError("tokens must not be given: with dppb=False or prompted=False the model has no prompt")
        elif tokens.dim() != 4 or tokens.shape[:2] != (image.shape[0], self.config.token_dim) or 0 in tokens.shape[2:]:
            raise ValueError(
                f"tokens must be [{image.shape[0]}, {self.config.token_dim}, h, w], got {list(tokens.shape)}"
            )


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype to which autocast would now cast `x` for a convolution, if it would."""
    device = x.device.type
    if device == "meta" or x.dtype == torch.float64 or not torch.is_autocast_enabled(device):
        return None
    return torch.get_autocast_dtype(device)


def shuffle(x: Tensor, factor: int) -> Tensor:
    """`pixel_shuffle`, or `pixel_unshuffle` for a negative factor."""
    batch, channels, height, width = x.shape
    if batch == 0:  # torch gives an empty batch the wrong shape
        grow, shrink = max(factor, 1), max(-factor, 1)
        return x.reshape(0, channels * shrink**2 // grow**2, height * grow // shrink, width * grow // shrink)
    return F.pixel_shuffle(x, factor) if factor > 0 else F.pixel_unshuffle(x, -factor)


def padded_size(height: int, width: int) -> tuple[int, int]:
    return (height + MULTIPLE - 1) // MULTIPLE * MULTIPLE, (width + MULTIPLE - 1) // MULTIPLE * MULTIPLE


def pad(image: Tensor) -> Tensor:
    """Pads bottom and right to a multiple of 64: by reflection, or by replication where a side is too short."""
    height, width = image.shape[2:]
    rows, columns = padded_size(height, width)
    if isinstance(rows + columns, torch.SymInt):
        return image.index_select(2, sources(height, rows, image)).index_select(3, sources(width, columns, image))
    bottom, right = rows - height, columns - width
    if right:
        image = F.pad(image, (0, right, 0, 0), mode="reflect" if right < width else "replicate")
    if bottom:
        image = F.pad(image, (0, 0, 0, bottom), mode="reflect" if bottom < height else "replicate")
    return image


def sources(side: int, padded: int, like: Tensor) -> Tensor:
    """The place that each of a padded side's is copied from."""
    place = torch.arange(MULTIPLE * opaque(padded // MULTIPLE), device=like.device)
    outside = torch.where(place[-1] + 1 < 2 * side, 2 * (side - 1) - place, side - 1)
    return torch.where(place < side, place, outside)


def cropped(x: Tensor, like: Tensor) -> Tensor:
    """Undoes `pad`."""
    height, width = like.shape[2:]
    if is_symbolic(height + width):
        rows, columns = (torch.arange(side, device=x.device) for side in (height, width))
        return x.index_select(2, rows).index_select(3, columns)
    return x[:, :, :height, :width]


def patch_grids(padded: Tensor) -> list[tuple[int, int]]:
    """Rows and columns of patches at each scale."""
    return [(padded.shape[2] // (PATCH * 2**s), padded.shape[3] // (PATCH * 2**s)) for s in range(SCALES)]


def resize(x: Tensor, size: tuple[int, int]) -> Tensor:
    return F.interpolate(x, size, mode="bilinear", align_corners=False)
