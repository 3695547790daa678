"""`fuse`, state dicts, torch.compile, DDP and wrong input, on the whole model."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn

import pixie_fast
from bench import cases
from pixie_fast import reference

from ..support import DEVICE
from .test_parity import tiny

OPTIONS = {"encoder": None, "width": 8, "token_dim": 8}


def test_state_dicts_load_strictly_both_ways():
    eager, fast = cases.randomise(reference.PixIE(**OPTIONS)), pixie_fast.PixIE(**OPTIONS)
    inputs = torch.rand(1, 3, 30, 70), torch.randn(1, 8, 4, 8)
    fast.load_state_dict(eager.state_dict())
    torch.testing.assert_close(fast(*inputs), eager(*inputs), atol=1e-3, rtol=1e-4)
    eager.load_state_dict(cases.randomise(fast).state_dict())
    torch.testing.assert_close(fast(*inputs), eager(*inputs), atol=1e-3, rtol=1e-4)
    assert list(fast.state_dict()) == list(eager.state_dict())


def test_the_same_seed_gives_the_same_start():
    states = []
    for kind in (reference.PixIE, pixie_fast.PixIE):
        torch.manual_seed(3)
        states.append(kind(**OPTIONS).state_dict())
    torch.testing.assert_close(*states, atol=0, rtol=0)


def test_fuse_shares_parameters_and_leaves_the_reference_alone():
    case = tiny()
    eager, inputs = case.reference, case.inputs.values()
    optimizer = torch.optim.SGD(eager.parameters(), lr=1e-3)
    fast = pixie_fast.fuse(eager)
    assert type(fast) is pixie_fast.PixIE and type(fast.scales[2].blocks[3]) is pixie_fast.DPPB
    assert not any(type(module).__module__.startswith("pixie_fast.model") for module in eager.modules())
    assert list(map(id, fast.parameters())) == list(map(id, eager.parameters()))
    before = fast(*inputs)
    before.mean().backward()
    optimizer.step()
    assert not torch.allclose(fast(*inputs), before)
    torch.testing.assert_close(fast(*inputs), eager(*inputs), atol=1e-3, rtol=1e-4)


def test_fuse_finds_blocks_inside_another_model():
    fast = pixie_fast.fuse(nn.Sequential(nn.Conv2d(3, 8, 1), nn.Sequential(reference.DenoisingBlock(8))))
    assert type(fast[1][0]) is pixie_fast.DenoisingBlock
    with pytest.raises(TypeError, match="module must be"):
        pixie_fast.fuse({})


def test_folded_weights_follow_writes_that_bypass_autograd():
    case, other = tiny(), tiny()
    fast = case.fast()
    with torch.inference_mode():
        fast(*case.inputs.values())
    for parameter, new in zip(fast.parameters(), other.reference.parameters(), strict=True):
        parameter.data.copy_(new)
    torch.testing.assert_close(
        fast(*case.inputs.values()), other.reference(*case.inputs.values()), atol=1e-3, rtol=1e-4
    )


def test_copies_stay_fast():
    case = tiny()
    fast = case.fast()
    for twin in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert [type(m) for m in twin.modules()] == [type(m) for m in fast.modules()]
        assert torch.equal(twin(*case.inputs.values()), fast(*case.inputs.values()))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_output_has_the_images_layout(layout):
    case = tiny()
    image, tokens = case.inputs.values()
    assert case.fast()(image.contiguous(memory_format=layout), tokens).is_contiguous(memory_format=layout)


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_fullgraph_with_dynamic_shapes(compiler, launches, long_loops, one_thread):
    torch.compiler.reset()
    fast = tiny(depth=1, denoise=False).fast()
    compiled = torch.compile(fast, fullgraph=True, dynamic=True, backend=compiler)
    for index, size in enumerate([(70, 100), (100, 130)]):
        image, tokens = torch.rand(1, 3, *size, device=DEVICE), torch.randn(1, 8, 5, 6, device=DEVICE)
        launches.clear()
        with torch.no_grad(), torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            got = compiled(image, tokens)
        assert "dppb_ffn_kernel" in launches
        with pixie_fast.backend("torch"):
            torch.testing.assert_close(got, fast(image, tokens), atol=1e-3, rtol=1e-4)


@pytest.mark.exhaustive
def test_training_under_inductor_with_dynamic_shapes(launches, long_loops):
    torch.compiler.reset()
    case = tiny(1, 70, 100, depth=1)
    fast, inputs = case.fast(), (case.inputs["image"], torch.randn(1, 8, 5, 6, device=DEVICE))
    outputs = torch.compile(fast, fullgraph=True, dynamic=True)(*inputs), case.reference(*inputs)
    got, want = (
        torch.cat([x.flatten() for x in torch.autograd.grad(out.square().mean(), list(fast.parameters()))])
        for out in outputs
    )
    assert (got - want).norm() <= 1e-4 * want.norm() and "dppb_ffn_bwd_kernel" in launches


@pytest.mark.slow
def test_fullgraph_with_the_encoder_and_autocast(random_encoders):
    torch.compiler.reset()
    eager, image = reference.PixIE(width=8).to(DEVICE), torch.rand(1, 3, 70, 100, device=DEVICE)
    with torch.no_grad():
        want = eager(image)
        with torch.autocast(DEVICE.type, torch.bfloat16):
            got = torch.compile(pixie_fast.fuse(eager), fullgraph=True, backend="eager")(image)
            rounded = eager(image)
    assert got.dtype == rounded.dtype and (got - want).norm() <= 2 * (rounded - want).norm()


def test_ddp_reduces_every_gradient(tmp_path, launches):
    """DDP raises in the second step if a parameter took no gradient in the first."""
    dist.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        for case in (cases.dppb(1, 16, 32, 8), cases.denoising_block(1, 4, 5, 8)):
            case = case.to(DEVICE)
            parameters = list(case.reference.parameters())
            want = torch.autograd.grad(case.fast()(*case.inputs.values()).sum(), parameters)
            wrapped = nn.parallel.DistributedDataParallel(case.fast())
            for _ in range(2):
                wrapped(*case.inputs.values()).sum().backward()
            torch.testing.assert_close([p.grad / 2 for p in parameters], list(want))
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("kind", [reference.PixIE, pixie_fast.PixIE])
@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda image, tokens: (image[0], tokens), ValueError, r"image must be \[B, 3, H, W\]"),
        (lambda image, tokens: (image[:, :, :0], tokens), ValueError, "image must be .* at least one pixel"),
        (lambda image, tokens: (image.byte(), tokens), TypeError, "image must be floating-point"),
        (lambda image, tokens: (image.numpy(), tokens), TypeError, "image must be a tensor"),
        (lambda image, tokens: (image.half(), tokens), TypeError, "image is torch.float16, but the model"),
        (lambda image, tokens: (image, None), ValueError, "tokens must be given"),
        (lambda image, tokens: (image, tokens[:, :4]), ValueError, r"tokens must be \[1, 8, h, w\]"),
        (lambda image, tokens: (image, tokens.to("meta")), ValueError, "tokens is on meta"),
    ],
)
def test_wrong_input_is_named(kind, spoil, error, message):
    with pytest.raises(error, match=message):
        kind(**OPTIONS)(*spoil(torch.rand(1, 3, 8, 8), torch.rand(1, 8, 2, 2)))
