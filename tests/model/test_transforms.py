"""What PyTorch can do to a whole call: the fast modules against the reference, on both backends."""

import copy

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from torch import func, nn
from torch.fx.experimental.proxy_tensor import make_fx

import pixie_fast
from bench import cases
from pixie_fast import reference
from pixie_fast.reference.encoder import DINOV2

from ..support import DEVICE, assert_close_together, every_op, outputs_and_gradients, small
from .test_parity import tiny

pytestmark = pytest.mark.filterwarnings(
    "ignore::FutureWarning", "ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning"
)


@pytest.fixture(params=["torch", "triton"])
def backend(request):
    with pixie_fast.backend(request.param):
        yield


class Marked(torch.Tensor):
    """A kernel would return a plain tensor."""


def dual(module, *inputs):
    with forward_ad.dual_level(), torch.no_grad():
        return forward_ad.unpack_dual(module(*(forward_ad.make_dual(x, x.cos()) for x in inputs))).tangent


def by_parameters(module, *inputs):
    parameters = dict(module.named_parameters())
    grads = func.grad(lambda p, x: func.functional_call(module, p, (x, *inputs[1:])).square().sum(), (0, 1))
    found, of_input = grads(parameters, inputs[0])
    return torch.cat([x.flatten() for x in (of_input, *found.values())])


def traced(module, *inputs):
    with torch.no_grad():
        return torch.jit.trace(module, inputs, check_trace=False)(*(x / 2 for x in inputs))


def exported(module, *inputs):
    program = torch.export.export(module, inputs)
    assert not any("pixie_fast" in str(node.target) for node in program.graph.nodes)
    return program.module()(*(x / 2 for x in inputs))


def subclassed(module, *inputs):
    out = module(*(x.as_subclass(Marked) for x in inputs))
    assert type(out) is Marked
    return out.as_subclass(torch.Tensor)


TRANSFORMS = {
    "jvp": lambda module, *inputs: func.jvp(module, inputs, tuple(x.cos() for x in inputs))[1],
    "dual tensors": dual,
    "vmap": lambda module, *inputs: func.vmap(module)(*(torch.stack([x, x / 2]) for x in inputs)),
    "grad": by_parameters,
    "functionalize": lambda module, *inputs: func.functionalize(module)(*inputs),
    "jit.trace": traced,
    "export": exported,
    "tensor subclass": subclassed,
}


def compare(case, transform):
    got, want = (TRANSFORMS[transform](x, *case.inputs.values()) for x in (case.fast(), case.reference))
    assert got.shape == want.shape and (got - want).norm() <= 1e-4 * want.norm() != 0


@every_op
@pytest.mark.parametrize("transform", [name for name in TRANSFORMS if name != "export"])
def test_ops(op, transform, backend, small_tiles):
    small_tiles(512)
    case = small(op).to(memory_format=torch.contiguous_format)  # under vmap, torch refuses some layouts
    compare(case, transform)


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_the_model(transform, backend):
    case = tiny(1, 50, 70, depth=1).to(memory_format=torch.contiguous_format)
    for scale in case.reference.scales:
        del scale.denoise[1:], scale.merge[1:], scale.down[2:]
    compare(case, transform)


def test_a_transform_inside_torch_compile(backend):
    torch.compiler.reset()
    case = small("layer_norm_gdfn")
    got = torch.compile(TRANSFORMS["jvp"], fullgraph=True, backend="eager")(case.fast(), *case.inputs.values())
    torch.testing.assert_close(got, TRANSFORMS["jvp"](case.reference, *case.inputs.values()))


@pytest.mark.parametrize("early", [False, True])
def test_make_fx_sees_the_kernels(early, launches):
    case = small("layer_norm_gdfn")
    with torch.no_grad():
        graph, x = make_fx(case.fast(), pre_dispatch=early)(case.inputs["x"]), torch.randn_like(case.inputs["x"])
        launches.clear()
        torch.testing.assert_close(graph(x), case.reference(x), atol=1e-4, rtol=1e-4)
    assert launches


def test_symbolic_trace(backend):
    case = small("layer_norm_gdfn")
    torch.testing.assert_close(*(torch.fx.symbolic_trace(x)(case.inputs["x"]) for x in (case.fast(), case.reference)))


def test_functional_call_stays_fused(launches):
    case, other = small("layer_norm_gdfn"), small("layer_norm_gdfn").reference
    got = func.functional_call(case.fast(), dict(other.named_parameters()), case.inputs["x"])
    torch.testing.assert_close(got, other(case.inputs["x"]), atol=1e-4, rtol=1e-4)
    assert launches


@pytest.fixture(scope="module")
def encoder_folder(tmp_path_factory):
    import timm

    vit = reference.Encoder(DINOV2, pretrained=False).vit
    timm.models._hub.save_for_hf(vit, folder := tmp_path_factory.mktemp("encoder"), safe_serialization=True)
    return folder


@pytest.fixture(scope="module")
def with_encoder(encoder_folder):
    options = {"width": 8, "encoder": f"local-dir:{encoder_folder}", "denoise": False, "attention": False}
    return options, cases.randomise(reference.PixIE(**options)).to(DEVICE)


@pytest.mark.parametrize("way", ["to_empty", "assign", "through meta", "to_empty of a real model"])
def test_meta_initialisation(way, with_encoder):
    (options, good), image = with_encoder, torch.rand(1, 3, 64, 64, device=DEVICE)
    if way in ("to_empty", "assign"):
        with torch.device("meta"):
            model = pixie_fast.PixIE(**options)
    else:
        model = pixie_fast.fuse(copy.deepcopy(good)).to("meta" if way == "through meta" else DEVICE)
    if way != "assign":
        model.to_empty(device=DEVICE)
    model.load_state_dict(good.state_dict(), assign=way == "assign")
    assert_close_together(*(outputs_and_gradients(x, image) for x in (model, good)))
    assert not any(isinstance(x, nn.Linear) for x in model.modules())
