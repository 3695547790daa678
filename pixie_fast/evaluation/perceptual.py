"""LPIPS with the VGG backbone, for the loss and as a metric."""

from collections.abc import Iterable, Iterator
from importlib import resources

import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor, nn

from ..core.layout import as_pixels, channels_last
from ..core.precision import widen
from ..ops import lpips
from ..ops.checks import check_like
from ..ops.registration import call
from ..ops.routing import ON_KERNELS, Route, route, width_gap
from ..portable.sweep import sweep
from ..portable.tiles import Cut, Tile, cover, whole
from ..reference import hub

BACKBONE = "timm/vgg16.tv_in1k"
SMALLEST_SIDE = 16  # VGG halves a picture four times
NORM_EPS = 1e-8


def backbone_weights() -> dict[str, Tensor]:
    """torchvision's VGG, without the classifier that is nine tenths of its file."""
    try:
        path = hub.weights_file(BACKBONE)
    except OSError as error:
        raise OSError(f"LPIPS needs {BACKBONE} from the Hugging Face Hub, which failed: {error}") from error
    with safe_open(path, "pt") as file:
        return {key: file.get_tensor(key) for key in file.keys() if key.startswith("features.")}  # noqa: SIM118


def random_weights() -> dict[str, Tensor]:
    from torchvision.models import vgg  # type: ignore[import-untyped]

    weights = vgg.make_layers(vgg.cfgs["D"]).state_dict(prefix="features.")
    return {key: nn.init.kaiming_normal_(x) if x.ndim > 1 else x for key, x in weights.items()}


def distance(a: Tensor, b: Tensor, weight: Tensor) -> Tensor:
    """`[B]`, for one stage's features. torchmetrics' own form writes ten maps, and takes longer than VGG on a CPU."""
    channels, weight = a.shape[1], weight.flatten()
    check_like(a, b=(b, a.shape), weight=(weight, (channels,)))
    gap = "LPIPS's weights are not frozen" if weight.requires_grad else width_gap(channels, lpips.MAX_CHANNELS)
    if route("LPIPS", a, b, weight, gap=gap) in ON_KERNELS:
        return call(lpips.distance, a, b, weight, NORM_EPS / channels)

    def step(tile: Tile, a: Tensor, b: Tensor, weight: Tensor) -> Tensor:
        a, b = (F.rms_norm(widen(as_pixels(x)), [channels], eps=NORM_EPS / channels) for x in (a, b))
        return (a - b).square().sum((1, 2)) @ weight

    tiles = cover(a) if a.is_cpu else [whole(a)]
    return sweep(step, tiles, [(a, Cut(1)), (b, Cut(1))], [weight], Cut()) / a.shape[1:].numel()


def features_on_kernels(stages: Iterable[nn.Module], x: Tensor) -> Iterator[Tensor]:
    """VGG with one pass between convolutions. The pooling that opens a stage is done by the stage before."""
    for stage in stages:
        *inner, last = [layer for layer in stage.children() if isinstance(layer, nn.Conv2d)]
        for layer in inner:
            x = call(lpips.bias_relu, F.conv2d(x, layer.weight, padding=1), layer.bias)
        features, x = call(lpips.bias_relu_pool, F.conv2d(x, last.weight, padding=1), last.bias)
        yield features


class LPIPS(nn.Module):
    """torchmetrics' network and linear weights. Pictures are `[B, 3, H, W]` in [0, 1], and distances `[B]`.

    Without `pretrained`, VGG has random weights, which take the same time and need no download.
    """

    def __init__(self, pretrained: bool = True) -> None:
        super().__init__()
        from torchmetrics.functional.image.lpips import _LPIPS  # the public class downloads from another host

        with torch.device("meta"):  # random weights for VGG's classifier take seconds
            self.layers = _LPIPS(net="vgg", pnet_rand=True, pretrained=False)
        backbone, stages = backbone_weights() if pretrained else random_weights(), self.layers.net
        weights = {key: backbone[f"features.{key.partition('.')[2]}"] for key in stages.state_dict()}
        stages.load_state_dict(weights, assign=True)
        with (resources.files("torchmetrics.functional.image") / "lpips_models/vgg.pth").open("rb") as file:
            self.layers.load_state_dict(torch.load(file, "cpu", weights_only=True), strict=False, assign=True)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def features(self, x: Tensor) -> Iterable[Tensor]:
        """The network's own `forward` defines a class in every call, which torch.compile cannot trace."""
        found = [self.layers.scaling_layer(2 * channels_last(x) - 1)]
        if route("LPIPS", x) is Route.KERNELS and not any(weight.requires_grad for weight in self.parameters()):
            return list(features_on_kernels(self.layers.net.children(), found[0]))
        for stage in self.layers.net.children():
            found.append(stage(found[-1]))
        return found[1:]

    def between(self, features: Iterable[Tensor], others: Iterable[Tensor]) -> Tensor:
        stages = zip(features, others, self.layers.lins.parameters(), strict=True)  # type: ignore[attr-defined]
        return torch.stack([distance(*stage) for stage in stages]).sum(0)

    def forward(self, x: Tensor, target: Tensor) -> Tensor:
        return self.between(self.features(x), self.features(target))


def random_lpips() -> LPIPS:
    return LPIPS(pretrained=False)
