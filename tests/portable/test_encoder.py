"""The encoder's products as convolutions."""

import pytest
import torch
import torch.nn.functional as F

import pixie_fast
from pixie_fast import reference
from pixie_fast.portable import encoder
from pixie_fast.reference.encoder import DINOV2, DINOV3


@pytest.fixture(autouse=True)
def products(monkeypatch):
    """They run on any processor and size, in several blocks of queries. Lists the width of each."""
    widths, product = [], encoder.product
    monkeypatch.setattr(encoder, "has_slow_products", lambda: True)
    monkeypatch.setattr(encoder, "LEAST_TOKENS", 2)
    monkeypatch.setattr(encoder, "SCORES", 500)
    monkeypatch.setattr(
        encoder, "product", lambda x, *args, **bias: widths.append(x.shape[-1]) or product(x, *args, **bias)
    )
    return widths


@pytest.mark.parametrize("name", [DINOV2, DINOV3])
def test_the_tokens_are_the_references(name, products, random_encoders):
    model, image = reference.PixIE(width=8, encoder=name), torch.rand(2, 3, 64, 128)
    for key, x in model.encoder.vit.named_parameters():  # or the blocks would add next to nothing
        if "gamma" in key or key.endswith("bias"):
            x.uniform_(-1, 1)
        elif "qkv.weight" in key:
            x *= 4
    tokens, fused = [], pixie_fast.fuse(model)
    for bf16 in (False, True):
        with torch.autocast("cpu", enabled=bf16):
            tokens.append(fused.encoder(image))
            assert set(products) >= ({64} if bf16 else {64, 384, 1536})
            products.clear()
            tokens.append(model.encoder(image))
            assert not products
    fast, want, fast_bf16, eager_bf16 = tokens
    assert (fast - want).norm() <= 1e-5 * want.norm()
    assert fast_bf16.dtype == eager_bf16.dtype and (fast_bf16 - want).norm() <= 2 * (eager_bf16 - want).norm()


@pytest.mark.parametrize(
    "options", [{"is_causal": True}, {"scale": 0.5}, {"attn_mask": torch.eye(9, dtype=torch.bool)}]
)
def test_other_attention_is_left_to_torch(options):
    q, k, v = torch.randn(3, 1, 2, 9, 8)
    with encoder.fast_products(q):
        got = F.scaled_dot_product_attention(q, k, v, **options)
    assert torch.equal(got, F.scaled_dot_product_attention(q, k, v, **options))
