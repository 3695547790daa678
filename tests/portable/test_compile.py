"""torch.compile and torch.export of the portable path."""

import pytest
import torch

from bench import cases
from pixie_fast.tuning.parity import MODES, check

from ..model.test_parity import tiny
from ..support import DEVICE
from .test_parity import TILED

OPAQUE = ["modulation_field", "layer_norm_mdta", "layer_norm_gdfn", "denoising_block", "dppb"]


def compiled(case, compiler):
    class Compiled(type(case)):
        def fast(self):
            module = super().fast()
            module.compile(fullgraph=True, backend=compiler)
            return module

    torch.compiler.reset()
    return Compiled(case.reference, case.inputs)


@pytest.mark.parametrize("name", OPAQUE)
@pytest.mark.parametrize("mode", ["fp32", "autocast-bf16"])
def test_compiled_ops_keep_their_tiles(name, mode, small_tiles):
    counts = small_tiles(TILED[name][1])
    check(compiled(cases.CASES[name](*TILED[name][0]), "aot_eager"), MODES[mode])
    assert min(counts) >= 8


def test_compiles_whole_with_dynamic_shapes(one_thread):
    torch.compiler.reset()
    case = tiny(depth=1)
    compiled = torch.compile(case.fast(), fullgraph=True, dynamic=True, backend="eager")
    for index, size in enumerate([(70, 100), (100, 130)]):
        inputs = torch.rand(1, 3, *size, device=DEVICE), torch.randn(1, 8, 5, 7, device=DEVICE)
        with torch.no_grad(), torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            torch.testing.assert_close(compiled(*inputs), case.reference(*inputs), atol=1e-3, rtol=1e-4)


def test_frozen_weights():
    case = cases.dppb(1, 16, 32, 8)
    case.reference.requires_grad_(False).ffn.requires_grad_()
    check(compiled(case, "aot_eager"), MODES["fp32"])


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "backward"), [("fp32", True), ("autocast-bf16", False)])
def test_the_model_under_inductor(mode, backward):
    check(compiled(tiny(depth=1), "inductor"), MODES[mode], backward=backward)


def test_an_exported_program_needs_only_torch():
    case = cases.dppb(1, 16, 32, 8)
    inputs = tuple(case.inputs.values())
    program = torch.export.export(case.fast(), inputs)
    assert not any("pixie_fast" in str(node.target) for node in program.graph.nodes)
    torch.testing.assert_close(program.module()(*inputs), case.reference(*inputs), atol=1e-4, rtol=1e-4)
