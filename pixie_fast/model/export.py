"""The model and its encoder as one ONNX file."""

import logging
import warnings
from pathlib import Path

import torch
from torch.export import Dim

from ..data.files import staged
from .pixie import PixIE

try:
    import onnxruntime
    import onnxscript  # noqa: F401  torch's exporter needs it, and would say so only after tracing
except ModuleNotFoundError as error:
    raise ValueError("export needs the `export` extra: in the checkout, run pip install '.[export]'") from error

TRACED = 2, 3, 70, 100
CHECKED = (1, 3, 1, 1), (2, 3, 20, 64), (1, 3, 192, 131)  # the least, replicated, whole and reflected sides
TOLERANCE = 0.1  # grey levels


def write(model: PixIE, path: Path) -> float:
    """Returns how far ONNX Runtime's output is from the model's, in grey levels. A wrong file is not kept."""
    sizes = [{0: Dim("batch"), 2: Dim("height"), 3: Dim("width")}]
    with staged(path) as staging, warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # torch's, about its own code
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)
        torch.onnx.export(
            model, (torch.zeros(TRACED),), staging, input_names=["image"], output_names=["enhanced"],
            dynamic_shapes=sizes, external_data=False, verbose=False,
        )  # fmt: skip
        if not (worst := difference(model, staging)) <= TOLERANCE:
            raise FloatingPointError(f"The exported model is off by {worst:.3g} grey levels, so {path} was not written")
    return worst


@torch.no_grad()
def difference(model: PixIE, path: Path) -> float:
    session, generator = onnxruntime.InferenceSession(path), torch.Generator().manual_seed(0)
    images = [torch.rand(shape, generator=generator) * torch.linspace(0.05, 0.5, shape[3]) for shape in CHECKED]
    errors = [torch.from_numpy(session.run(None, {"image": x.numpy()})[0]) - model(x) for x in images]
    return 255 * float(torch.cat([x.flatten() for x in errors]).abs().max())
