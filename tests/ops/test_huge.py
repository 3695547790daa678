"""Maps of more than 2^31 elements, and launches of more than 65,535 tiles."""

import mmap

import pytest
import torch
from torch.utils._pytree import tree_map_only

from bench import cases, traffic
from pixie_fast.tuning.parity import MODES

from ..support import DEVICE, every_op

HEIGHT, WIDTH, CHANNELS = 4000, 6000, 96


def huge(op, batch=1, height=HEIGHT, width=WIDTH, channels=CHANNELS):
    with torch.device("meta"):
        case = cases.CASES[op](batch, height, width, channels)
    return traffic.trace(case, MODES["bf16"])


def reserve(like):
    """Address space in the shape of `like`. Only the pages that are touched take memory."""
    size, no_reserve = like.untyped_storage().nbytes(), 0x4000
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve)
    return torch.frombuffer(pages, dtype=like.dtype).as_strided(like.shape, like.stride(), like.storage_offset())


@every_op
@pytest.mark.parametrize("size", [(1, 16000, 16000, 32), (1, 16, 1 << 21, 8), (1, 1 << 21, 16, 8), (70_000, 16, 16, 8)])
def test_large_counts_go_on_axis_0(op, size):
    grids = [launch.grid for launch in huge(op, *size).kernels]
    assert grids and all(grid[0] < 2**31 and max(grid[1:], default=0) <= 65_535 for grid in grids)


@every_op
@pytest.mark.skipif(DEVICE.type == "cuda", reason="a GPU runs the whole launch, below")
@pytest.mark.parametrize(
    "size", [pytest.param((1, HEIGHT, WIDTH, CHANNELS), marks=pytest.mark.slow), (3, HEIGHT, WIDTH, 32)]
)
def test_last_program_of_each_launch_stays_in_bounds(op, size):
    """The interpreter raises on an int32 overflow."""
    from bench import interpreter

    torch.use_deterministic_algorithms(False)
    furthest = 0
    for launch in huge(op, *size).kernels:
        args = tree_map_only(torch.Tensor, reserve, launch.args)
        with interpreter.last_program() as work:
            launch.kernel[launch.grid](*args, **launch.settings)
        furthest = max(furthest, work.furthest_element)
    assert furthest > 2**31


@every_op
@pytest.mark.gpu
def test_last_image_of_a_huge_batch(op, launches):
    """Every image is the same, so the last, past element 2^31, must equal the first."""
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 60 << 30:
        pytest.skip("needs 60 GB of free GPU memory")
    case = cases.CASES[op](1, 512, 512, 32).to(DEVICE, torch.bfloat16)
    batch = 2**31 // (512 * 512 * 32) + 2
    inputs = [x.expand(batch, -1, -1, -1).contiguous(memory_format=torch.channels_last) for x in case.inputs.values()]
    out = case.fast().requires_grad_(False)(*(x.requires_grad_() for x in inputs))
    grads = torch.autograd.grad(out, inputs, out.detach())
    for result in (out, *grads):
        assert result[0].isfinite().all() and torch.equal(result[-1], result[0])
