"""CUDA graphs in `enhance`. With no GPU, a stand-in for a graph keeps the model as it was when it was captured."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import pixie_fast
from pixie_fast.enhancing import replay
from pixie_fast.enhancing.engine import Engine
from pixie_fast.model import trial

from ..support import DEVICE

pytestmark = pytest.mark.filterwarnings("error:enhance goes on")


@pytest.fixture
def model():
    model = pixie_fast.PixIE(width=8, denoise=DEVICE.type == "cuda", dppb=False)
    return trial.randomise(model).to(DEVICE).requires_grad_(False)


@pytest.fixture
def events(monkeypatch):
    """Lists each capture and replay."""
    events, real = [], replay.capture

    def on_a_cpu(call):
        results = call()
        (work,) = [x.cell_contents for x in call.__closure__ if callable(x.cell_contents)]
        (images,) = [x.cell_contents for x in call.__closure__ if isinstance(x.cell_contents, torch.Tensor)]
        model = work.__self__.model
        frozen = Engine(copy.deepcopy(model, {id(x): nn.Parameter(x.data, False) for x in model.parameters()}))
        return lambda: [old.copy_(new) for old, new in zip(results, frozen.develop(images), strict=True)], results

    def capture(call):
        events.append("capture")
        start, results = (real if DEVICE.type == "cuda" else on_a_cpu)(call)
        return lambda: (events.append("replay"), start()), results

    monkeypatch.setattr(replay, "capture", capture)
    if DEVICE.type == "cpu":
        monkeypatch.setattr(torch.cuda, "device", lambda device: nullcontext())
        monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(synchronize=lambda: None))
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(total_memory=1 << 36))
    return events


def photo(side=20):
    return torch.randint(256, (1, 3, side, 30), dtype=torch.uint8, device=DEVICE)


@torch.no_grad()
def run(model, images, size=1):
    return replay.run(model, Engine(model).develop, images, "settings", size)


@torch.no_grad()
def direct(model, images):
    return Engine(model).develop(images)[0]


def test_a_size_is_captured_when_it_repeats_and_no_result_is_overwritten(model, events):
    photos = [photo() for _ in range(4)] + [photo(21)]
    with torch.inference_mode():
        results = [run(model, x) for x in photos[:2]]
    results += [run(model, x) for x in photos[2:]]
    assert events == ["capture", "replay", "replay", "replay"]
    assert all(torch.equal(got, direct(model, x)) for got, x in zip(results, photos, strict=True))


def test_threads_get_their_own_results(model, events):
    photos = [photo(20 + index % 2) for index in range(16)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: run(model, x), photos))
    assert events.count("capture") == 2
    assert all(torch.equal(got, direct(model, x)) for got, x in zip(results, photos, strict=True))


CHANGES = {
    "values": lambda model: model.scales[0].embed.conv5.weight.data.mul_(2),
    "data": lambda model: setattr(model.stem.weight, "data", 2 * model.stem.weight),
    "parameter": lambda model: setattr(model.stem, "weight", nn.Parameter(2 * model.stem.weight)),
    "layer": lambda model: setattr(model, "stem", nn.Conv2d(3, 8, 1).to(DEVICE)),
    "attribute": lambda model: setattr(model.fusion.conv2, "padding_mode", "circular"),
    "hook": lambda model: model.stem.register_forward_hook(lambda layer, inputs, out: 2 * out),
    "parametrisation": lambda model: nn.utils.parametrize.register_parametrization(model.stem, "weight", nn.ReLU()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_no_result_comes_from_a_stale_model(change, model, events):
    images = photo()
    before = [run(model, images) for _ in range(3)][-1]
    CHANGES[change](model)
    for _ in range(4):
        assert torch.equal(run(model, images), direct(model, images))
    assert not torch.equal(before, direct(model, images))
    assert events.count("capture") == (1 if change in ("values", "hook", "parametrisation") else 2)


def test_graphs_stay_within_their_memory_and_go_with_their_model(events):
    model = pixie_fast.PixIE(width=8, denoise=False, dppb=False).to(DEVICE)
    room = replay.MEMORY_SHARE * torch.cuda.get_device_properties(DEVICE).total_memory
    for side, size in [(5, 0.4 * room), (6, 0.4 * room), (5, 0.4 * room), (7, 0.4 * room), (8, 1.1 * room)]:
        for _ in range(2):
            run(model, photo(side), size)
    assert sorted(graph.images.shape[2] for graph in replay._models[model].graphs.values()) == [5, 7]
    del model
    gc.collect()
    assert not replay._models


def test_graphs_give_way_when_memory_runs_out(model, events):
    def work(images):
        if replay._models[model].graphs:
            raise torch.OutOfMemoryError
        return images, torch.tensor(True)

    for _ in range(2):
        run(model, photo())
    assert replay.run(model, work, photo(9), None, 1).shape[2] == 9


@pytest.mark.parametrize("fault", ["differs", "not permitted"])
def test_a_faulty_graph_is_never_used(fault, model, events, monkeypatch):
    def capture(call):
        events.append("capture")
        if fault != "differs":
            raise RuntimeError("operation not permitted when stream is capturing")
        return lambda: None, call()

    monkeypatch.setattr(replay, "capture", capture)
    images = photo()
    with pytest.warns(UserWarning, match=fault):
        results = [run(model, images) for _ in range(5)]
    assert events == ["capture"] and all(torch.equal(x, direct(model, images)) for x in results)


def test_a_replay_that_is_not_finite_says_so(model, events):
    for _ in range(2):
        run(model, photo())
    model.stem.weight.data.fill_(float("nan"))
    assert run(model, photo()) is None and events[-2:] == ["replay", "replay"]


@pytest.mark.gpu
@pytest.mark.parametrize("encoder", [pixie_fast.reference.encoder.DINOV2, pixie_fast.reference.encoder.DINOV3])
def test_enhance_replays_with_the_encoder_inside(encoder, random_encoders, events, monkeypatch):
    monkeypatch.setattr(trial, "find_fault", lambda trial: None)
    model = trial.randomise(pixie_fast.PixIE(encoder=encoder)).to(DEVICE)
    arrays = [photo(70)[0].permute(1, 2, 0).cpu().numpy() for _ in range(6)]
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda x: pixie_fast.enhance(x, weights=model), arrays))
    assert events.count("capture") == 1 and events.count("replay") == 5
    monkeypatch.setattr(replay, "_models", {})
    monkeypatch.setattr(replay, "is_due", lambda own, key: False)
    assert all((got == pixie_fast.enhance(x, weights=model)).all() for got, x in zip(results, arrays, strict=True))
