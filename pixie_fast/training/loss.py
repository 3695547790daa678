"""The training objective."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchmetrics.functional.image import structural_similarity_index_measure

from ..perceptual import LPIPS
from .recipe import Recipe


class Loss(nn.Module):
    """L1, plus the recipe's shares of LPIPS and of 1 - SSIM."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.recipe, self.lpips = recipe, LPIPS() if recipe.lpips else None

    def forward(self, output: Tensor, target: Tensor) -> dict[str, Tensor]:
        """The `total`, and each term before its weight."""
        terms = {"l1": F.l1_loss(output, target)}
        if self.lpips is not None:
            pictures = (x.contiguous(memory_format=torch.channels_last) for x in (output, target))
            terms["lpips"] = self.lpips(*pictures).mean()
        if self.recipe.ssim:
            with torch.autocast(output.device.type, enabled=False):  # its variances are differences of means
                terms["ssim"] = 1 - torch.as_tensor(structural_similarity_index_measure(output, target, data_range=1.0))
        total = torch.stack([getattr(self.recipe, name, 1) * value for name, value in terms.items()]).sum()
        return {"total": total, **terms}
