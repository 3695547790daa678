"""A real photo through the full-size model with a pretrained encoder, on the kernels."""

import pytest
import torch

from bench.cases import Case, randomise
from pixie_fast import reference
from pixie_fast.reference.encoder import DINOV2
from pixie_fast.tuning.parity import MODES, check

from ..support import DEVICE


@pytest.mark.exhaustive
def test_a_darkened_photo(launches, long_loops):
    photo = torch.from_numpy(pytest.importorskip("skimage.data").astronaut()).permute(2, 0, 1)[None] / 255
    dark = 0.15 * photo**2 + 0.01 * torch.rand_like(photo)
    try:
        model = randomise(reference.PixIE(encoder=DINOV2))
    except reference.EncoderUnavailableError:
        pytest.skip("needs the Hugging Face Hub")
    image = dark if DEVICE.type == "cuda" else dark[:, :, 90:150, 190:250]
    check(Case(model, {"image": image}, frozen=("image",)).to(DEVICE), MODES["fp32"])
    assert launches.count("dppb_ffn_kernel") == 12 and launches.count("dppb_ffn_bwd_kernel") == 12
