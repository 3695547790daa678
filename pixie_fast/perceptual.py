"""LPIPS with the VGG backbone, for the loss and as a metric."""

from torch import Tensor, nn

BACKBONE = "vgg16.tv_in1k"
SMALLEST_SIDE = 16  # VGG halves a picture four times


class LPIPS(nn.Module):
    """torchmetrics' network and linear weights, on torchvision's VGG weights as the Hugging Face Hub serves them."""

    def __init__(self) -> None:
        super().__init__()
        import timm
        from torchmetrics.functional.image.lpips import _LPIPS  # the public class downloads from another host

        try:
            backbone = timm.create_model(BACKBONE, pretrained=True).features.state_dict()
        except OSError as error:
            raise OSError(f"LPIPS needs timm/{BACKBONE} from the Hugging Face Hub, which failed: {error}") from error
        self.distance = _LPIPS(net="vgg", pnet_rand=True)
        stages = self.distance.net
        stages.load_state_dict({key: backbone[key.partition(".")[2]] for key in stages.state_dict()})

    def forward(self, x: Tensor, target: Tensor) -> Tensor:
        """`[B]`, for pictures `[B, 3, H, W]` in [0, 1]."""
        return self.distance(x, target, normalize=True).flatten().float()
