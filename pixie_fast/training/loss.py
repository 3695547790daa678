"""The training objective."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchmetrics.functional.image import structural_similarity_index_measure

from ..evaluation.perceptual import LPIPS
from .recipe import EDGE_STEP, Recipe

MOST_GAIN = 2
WINDOW, RIM = 17, 24  # pixels: a patch, and as far as zero padding shows
EVEN = 0.1 / 255  # the most that an even surface bends between neighbours


def gain(output: Tensor, target: Tensor) -> Tensor:
    """What brings each output to its target's mean. It is bounded, since a young model's output may be black."""
    have, want = (x.mean((1, 2, 3), keepdim=True).clamp_min(1 / 255) for x in (output, target))
    return (want / have).clamp(1 / MOST_GAIN, MOST_GAIN)


def edges(error: Tensor, scales: int) -> Tensor:
    """The mean step between neighbours, summed over both axes and all scales."""
    pyramid = (F.avg_pool2d(error, EDGE_STEP**scale) for scale in range(scales))
    return torch.stack([x.diff(dim=axis).abs().mean() for x in pyramid for axis in (2, 3)]).sum()


def local_mean(x: Tensor) -> Tensor:
    for window, padding in (((WINDOW, 1), (WINDOW // 2, 0)), ((1, WINDOW), (0, WINDOW // 2))):
        x = F.avg_pool2d(x, window, 1, padding, count_include_pad=False)
    return x


def frame(output: Tensor, target: Tensor) -> Tensor:
    """The error's departure from its local mean, where the target is even. The border counts more, and corners most."""
    bend = F.pad(target.diff(2, 2).abs(), (0, 0, 1, 1)) + F.pad(target.diff(2, 3).abs(), (1, 1))
    error = output - target
    wrong = (error - local_mean(error)).abs() * (local_mean(bend.amax(1, keepdim=True)) < EVEN)

    def ends(x: Tensor, axis: int, width: int) -> Tensor:
        width = min(width, x.shape[axis] // 2)
        return torch.cat([x.narrow(axis, 0, width), x.narrow(axis, -width, width)], axis)

    sides = [ends(wrong, axis, width).mean() for axis in (2, 3) for width in (2, RIM)]
    return wrong.mean() + (torch.stack(sides).sum() + ends(ends(wrong, 2, 2), 3, 2).mean()) / 4


class Loss(nn.Module):
    """L1, plus the recipe's shares of LPIPS, of 1 - SSIM and of the L1 between edges."""

    def __init__(self, recipe: Recipe, pretrained: bool = True) -> None:
        super().__init__()
        self.recipe, self.lpips = recipe, LPIPS(pretrained) if recipe.lpips else None

    def forward(self, output: Tensor, target: Tensor) -> dict[str, Tensor]:
        """The `total`, and each term before its weight."""
        if self.recipe.gt_mean:
            output = output * gain(output, target) ** self.recipe.gt_mean
        terms = {"l1": F.l1_loss(output, target)}
        if self.recipe.edges:  # L1 cannot see a ripple on a surface that is too dark or too bright all over
            terms["edges"] = edges(output - target, self.recipe.edge_scales)
        if self.recipe.frame:
            terms["frame"] = frame(output, target)
        if self.lpips is not None:
            terms["lpips"] = self.lpips(output, target).mean()
        if self.recipe.ssim:
            with torch.autocast(output.device.type, enabled=False):  # its variances are differences of means
                terms["ssim"] = 1 - torch.as_tensor(structural_similarity_index_measure(output, target, data_range=1.0))
        total = torch.stack([getattr(self.recipe, name, 1) * value for name, value in terms.items()]).sum()
        return {"total": total, **terms}
