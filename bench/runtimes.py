"""What someone who wants speed on a CPU would do with the reference: export it to a runtime, or tune the allocator."""

import ctypes
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from glibc's malloc.h

Runner = Callable[[], Any]


def keep_memory() -> None:
    """From now on, glibc takes large blocks from its heap and never returns them, so no page faults twice."""
    libc = ctypes.CDLL("libc.so.6")
    if not (libc.mallopt(M_MMAP_MAX, 0) and libc.mallopt(M_TRIM_THRESHOLD, -1)):
        raise OSError("glibc refused to keep its memory")


def exported(module: nn.Module, inputs: Sequence[Tensor]) -> bytes:
    """In ONNX, at a fixed size, which lets a runtime fold the most."""
    program: Any = torch.onnx.export(module.eval(), tuple(inputs), verbose=False)
    return program.model_proto.SerializeToString()


def in_openvino(model: bytes, inputs: Sequence[Tensor], bf16: bool) -> Runner:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # it then reports nothing
    import openvino

    core = openvino.Core()
    hints = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "bf16" if bf16 else "f32"}
    compiled = core.compile_model(
        core.read_model(model), "CPU", hints | {"INFERENCE_NUM_THREADS": torch.get_num_threads()}
    )
    infer = functools.partial(compiled.create_infer_request().infer, share_inputs=True, share_outputs=True)
    return lambda: infer([x.numpy() for x in inputs])[0]


def in_onnxruntime(model: bytes, inputs: Sequence[Tensor], bf16: bool) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    feed = {slot.name: x.numpy() for slot, x in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: session.run(None, feed)[0]


@torch.no_grad()
def runner(name: str, module: nn.Module, inputs: Sequence[Tensor], bf16: bool) -> Runner:
    """It is checked against `module`, which is in fp32."""
    run = {"openvino": in_openvino, "onnxruntime": in_onnxruntime}[name](exported(module, inputs), inputs, bf16)
    wanted = module(*inputs)
    if not (error := (torch.tensor(run()) - wanted).norm() / wanted.norm()) < (0.1 if bf16 else 1e-3):
        raise ValueError(f"its output is off by {error:.1e}")
    return run
