"""Pixel-space enhancement (section 3.2): MRPE, SCC and the DINO-prompted pixel block."""

import torch
import torch.nn.functional as F
from einops import repeat
from torch import Tensor, nn

from . import functional
from .denoiser import MDTA
from .functional import PATCH
from .layers import conv, dwconv, weight_and_bias

PROMPT_DIM = 256


class MRPE(nn.Module):
    """Multi-receptive-field pixel embedding."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv1 = conv(channels, channels // 4, 1, bias=True)
        self.conv3 = conv(channels, 3 * channels // 8, 3, bias=True)
        self.conv5 = conv(channels, 3 * channels // 8, 5, bias=True)
        self.mix = conv(channels, channels, 1, bias=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.mix(torch.cat([self.conv1(x), self.conv3(x), self.conv5(x)], dim=1))


class SCC(nn.Module):
    """Spatial-channel compaction around an MDTA."""

    def __init__(self, channels: int, attn_dim: int = 16) -> None:
        super().__init__()
        self.compress = conv(PATCH * PATCH * channels, attn_dim, 1, bias=True)
        self.mdta = MDTA(attn_dim)
        self.expand = conv(attn_dim, PATCH * PATCH * channels, 1, bias=True)
        with torch.no_grad():  # ICNR: every pixel of a patch starts with the same filter
            for parameter in self.expand.parameters():
                parameter.copy_(repeat(parameter[:channels], "c ... -> (pixel c) ...", pixel=PATCH * PATCH))

    @property
    def weights(self) -> functional.SCCWeights:
        return functional.SCCWeights(*weight_and_bias(self.compress), *self.mdta.weights, *weight_and_bias(self.expand))

    def forward(self, x: Tensor) -> Tensor:
        return functional.unfold(self.expand(self.mdta(self.compress(functional.fold(x)))))


class FFN(nn.Module):
    """The per-pixel feed-forward network."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.fc1 = conv(channels, 4 * channels, 1, bias=True)
        self.fc2 = conv(4 * channels, channels, 1, bias=True)

    @property
    def weights(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return *weight_and_bias(self.fc1), *weight_and_bias(self.fc2)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(F.gelu(self.fc1(x)))


class DPPB(nn.Module):
    """DINO-prompted pixel block (equations 3 to 5). It starts as the identity (AdaLN-Zero).

    `continuous=False` holds the modulation constant over each patch, and `attention=False` leaves only the FFN step.
    """

    def __init__(self, channels: int, attn_dim: int = 16, continuous: bool = True, attention: bool = True) -> None:
        super().__init__()
        steps = 2 if attention else 1
        self.modulation = conv(PROMPT_DIM, 3 * steps * channels, 1, bias=True)
        self.smooth = dwconv(3 * steps * channels, bias=True) if continuous else None
        self.attn = SCC(channels, attn_dim) if attention else None
        self.ffn = FFN(channels)

        with torch.no_grad():
            for parameter in self.modulation.parameters():
                parameter.zero_()
            if self.smooth is not None:
                nn.init.dirac_(self.smooth.weight, groups=self.smooth.groups)
            _, last_bias = weight_and_bias(self.smooth or self.modulation)
            last_bias.view(steps, 3, channels).copy_(torch.tensor([[1.0], [0.0], [0.0]]))  # scale, shift, gate

    @property
    def weights(self) -> functional.DPPBWeights:
        weight, bias = (None, None) if self.smooth is None else weight_and_bias(self.smooth)
        return functional.DPPBWeights(weight, bias, *self.ffn.weights, None if self.attn is None else self.attn.weights)

    def forward(self, x: Tensor, prompt: Tensor) -> Tensor:
        """`x` is `[B, C, 16h, 16w]` and `prompt` is `[B, 256, h, w]`."""
        m = self.modulation(prompt)
        field = functional.patchwise_field(m) if self.smooth is None else self.smooth(functional.upsample(m))
        chunks = field.split(x.shape[1], dim=1)
        if self.attn is not None:
            x = functional.modulated_step(x, self.attn, *chunks[:3])
        return functional.modulated_step(x, self.ffn, *chunks[-3:])
