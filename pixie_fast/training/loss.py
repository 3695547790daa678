"""The training objective."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchmetrics.functional.image import structural_similarity_index_measure

from ..evaluation.perceptual import LPIPS
from .recipe import EDGE_STEP, Recipe

MOST_GAIN = 2
RIM, EVEN = 4, 2 / 255  # pixels, and how much an even surface may change over them


def gain(output: Tensor, target: Tensor) -> Tensor:
    """What brings each output to its target's mean. It is bounded, since a young model's output may be black."""
    have, want = (x.mean((1, 2, 3), keepdim=True).clamp_min(1 / 255) for x in (output, target))
    return (want / have).clamp(1 / MOST_GAIN, MOST_GAIN)


def edges(error: Tensor, scales: int) -> Tensor:
    """The mean step between neighbours, summed over both axes and all scales."""
    pyramid = (F.avg_pool2d(error, EDGE_STEP**scale) for scale in range(scales))
    return torch.stack([x.diff(dim=axis).abs().mean() for x in pyramid for axis in (2, 3)]).sum()


def frame(output: Tensor, target: Tensor) -> Tensor:
    """How far the outermost pixels of an even surface depart from those further in. Corners count as much as sides."""

    def further_in(x: Tensor) -> Tensor:
        for axis in (2, 3):  # replication's backward is not deterministic on a GPU
            x_in = x.narrow(axis, RIM, x.shape[axis] - 2 * RIM)
            x = torch.cat([*[x_in.narrow(axis, 0, 1)] * RIM, x_in, *[x_in.narrow(axis, -1, 1)] * RIM], axis)
        return x

    error = output - target
    is_even = (target - further_in(target)).abs().amax(1, keepdim=True) < EVEN
    wrong = (error - further_in(error)).abs() * is_even
    rows, columns = (torch.cat([wrong.narrow(axis, 0, RIM), wrong.narrow(axis, -RIM, RIM)], axis) for axis in (2, 3))
    return (rows.mean() + columns.mean()) / 2 + torch.cat([rows[..., :2], rows[..., -2:]], 3).mean()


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
