import copy
import pickle

import huggingface_hub
import pytest
import timm
import torch
from safetensors.torch import save_file

from pixie_fast import reference
from pixie_fast.reference import hub
from pixie_fast.reference.encoder import DINOV2, DINOV3

from ..support import python


@pytest.fixture(scope="module")
def dinov3():
    return reference.Encoder(DINOV3, pretrained=False)


def test_tokens_are_layers_2_5_8_11_through_the_final_norm(dinov3):
    vit, image, outputs = dinov3.vit, torch.rand(1, 3, 64, 128), []
    hooks = [vit.blocks[i].register_forward_hook(lambda block, args, out: outputs.append(out)) for i in (2, 5, 8, 11)]
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
    vit.forward_features((image - mean) / std)
    for hook in hooks:
        hook.remove()
    want = torch.cat([vit.norm(out)[:, vit.num_prefix_tokens :] for out in outputs], dim=-1)
    torch.testing.assert_close(dinov3(image), want.mT.reshape(1, 1536, 4, 8))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_patch_of_14_still_gives_one_token_for_16_pixels(dtype):
    tokens = reference.Encoder(DINOV2, pretrained=False).to(dtype)(torch.rand(2, 3, 64, 128, dtype=dtype))
    assert (tokens.shape, tokens.dtype) == ((2, 1536, 4, 8), dtype)


@pytest.mark.parametrize(
    ("size", "limit", "grid"),
    [
        ((1088, 1920), 8192, (68, 120)),
        ((4032, 6016), 8192, (74, 110)),
        ((4032, 6016), None, (252, 376)),
        ((64, 64_000), 100, (1, 100)),
        ((64_000, 64), 100, (100, 1)),
    ],
)
def test_the_grid_is_capped(dinov3, size, limit, grid, monkeypatch):
    monkeypatch.setattr(dinov3, "max_tokens", limit)
    assert dinov3.grid(*size) == grid


def test_the_encoder_stays_frozen_and_out_of_the_checkpoint(random_encoders):
    model = reference.PixIE(width=8, max_prompt_tokens=9).train().requires_grad_(True)
    assert model.state_dict().keys() == reference.PixIE(width=8, encoder=None).state_dict().keys()
    assert not model.encoder.vit.training and not any(p.requires_grad for p in model.encoder.vit.parameters())
    image = torch.rand(1, 3, 64, 64, requires_grad=True)
    tokens = model.encoder(image)
    assert tokens.shape == (1, 1536, 3, 3) and not tokens.requires_grad
    assert model(image[:0]).shape == (0, 3, 64, 64)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(twin(image), model(image, tokens=tokens))


def test_a_failed_download_names_the_ways_out(tmp_path):
    script = """
import pixie_fast
try:
    pixie_fast.PixIE()
except pixie_fast.EncoderUnavailableError as error:
    print(error)
"""
    message = python("-c", script, HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path), HF_HUB_CACHE=str(tmp_path))
    assert all(part in message for part in (DINOV3, DINOV2, "local-dir:", "encoder=None", "hf auth login"))


def test_an_encoder_in_a_folder(dinov3, tmp_path):
    timm.models._hub.save_for_hf(dinov3.vit, tmp_path, safe_serialization=True)
    image = torch.rand(1, 3, 64, 64)
    assert torch.equal(reference.Encoder(f"local-dir:{tmp_path}")(image), dinov3(image))
    with pytest.raises(reference.EncoderUnavailableError):
        reference.Encoder(f"local-dir:{tmp_path / 'missing'}")


@pytest.mark.parametrize("name", [DINOV2, DINOV3])
def test_a_folder_needs_only_the_weights(name, tmp_path):
    encoder, image = reference.Encoder(name, pretrained=False), torch.rand(1, 3, 64, 64)
    save_file(encoder.vit.state_dict(), file := tmp_path / "model.safetensors")
    assert torch.equal(reference.Encoder(f"local-dir:{tmp_path}")(image), encoder(image))
    file.write_bytes(file.read_bytes()[:999])
    with pytest.raises(reference.EncoderUnavailableError, match=r"model\.safetensors is damaged"):
        reference.Encoder(f"local-dir:{tmp_path}")


def test_a_cached_file_costs_no_request_and_a_missing_one_a_single_request(tmp_path, monkeypatch):
    def refuse(url, timeout):
        requests.append(url)
        raise ConnectionError

    requests, file = [], tmp_path / "models--owner--name/snapshots" / (40 * "a") / "model.safetensors"
    file.parent.mkdir(parents=True)
    file.touch()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", refuse)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", None)
    assert hub.weights_file("owner/name", 40 * "a") == file and not requests
    with pytest.raises(OSError, match=f"owner/name/resolve/{40 * 'b'}/model.safetensors could not be fetched"):
        hub.weights_file("owner/name", 40 * "b")
    assert len(requests) == 1


@pytest.mark.parametrize("name", ["no_such_model", "resnet18"])
def test_a_wrong_name_is_refused(name):
    with pytest.raises(ValueError, match=f"encoder must name a vision transformer.*{name}"):
        reference.Encoder(name, pretrained=False)
