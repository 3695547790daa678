"""Training on the kernels follows the reference's loss curve."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pixie_fast
from pixie_fast import reference
from pixie_fast.reference.pixel_blocks import PROMPT_DIM
from pixie_fast.training.batches import Batch
from pixie_fast.training.loss import Loss
from pixie_fast.training.recipe import Recipe
from pixie_fast.training.state import State
from pixie_fast.training.step import Step

from ..support import DEVICE

# At the full rate, the wide layers of SCC make even the reference amplify its own rounding.
RECIPE = Recipe(steps=16, lr=5e-3, final_lr=2.5e-3, patch_lr=0.02, lpips=0)
SIDE = 32  # with one patch, the gradient of the attention is only rounding, which Adam makes into full steps


class Small(nn.Module):
    """One block of each kind, between frozen layers: whatever it learns comes from the blocks' gradients."""

    def __init__(self):
        super().__init__()
        self.stem, self.head = (nn.Conv2d(*x, 1).requires_grad_(False) for x in ((3, 8), (8, 3)))
        self.denoise, self.blocks = reference.DenoisingBlock(8, 1), nn.ModuleList([reference.DPPB(8, 8)])
        self.register_buffer("prompt", 0.1 * torch.randn(1, PROMPT_DIM, 2, 2))

    def forward(self, image, tokens):
        return image + self.head(self.blocks[0](self.denoise(self.stem(image)), self.prompt))


def curve(model, targets):
    step = Step(State(model, RECIPE), model, Loss(RECIPE), None, bf16=False)
    return torch.stack([step.work(step.begin(Batch({"low": x / 5, "target": x})))["total"] for x in targets.split(1)])


@pytest.mark.slow
def test_a_small_model_on_the_kernels_follows_the_references_curve(launches):
    model = Small().to(DEVICE)
    targets = F.interpolate(0.3 + 0.6 * torch.rand(RECIPE.steps, 3, 3, 3), SIDE, mode="bilinear")
    want = curve(copy.deepcopy(model), targets)
    assert not launches and want[-4:].mean() < 0.5 * want[:4].mean()
    torch.testing.assert_close(curve(copy.deepcopy(model).double(), targets.double()), want, rtol=1e-4, atol=0)
    got = curve(pixie_fast.fuse(model), targets)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=0)
    assert sum("bwd" in name for name in set(launches)) >= 4
