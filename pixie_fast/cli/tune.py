"""`pixie-fast tune`."""

from typing import Annotated

from typer import Option


def tune(
    device: Annotated[str | None, Option(help="Such as cuda:1.", show_default="the first GPU")] = None,
    minutes: Annotated[float, Option(help="About how long to search for.", min=0.1)] = 8,
    restormer: Annotated[bool, Option("--restormer", help="Tune Restormer's blocks, not PixIE's.")] = False,
) -> None:
    """Find this GPU's fastest launch settings, and store them for every later run."""
    import torch
    from tqdm import tqdm

    from ..core import devices
    from ..ops.routing import device_gap

    gpu = devices.choose(device)
    if gap := device_gap(gpu) if gpu.type == "cuda" else "the kernels need a GPU":
        raise ValueError(f"There is nothing to tune on {gpu}: {gap}")
    from ..kernels import tuned
    from ..tuning import search

    workloads = search.RESTORMER if restormer else search.WORKLOADS
    with torch.cuda.device(gpu), tqdm(total=len(workloads), unit="block", disable=None) as bar:
        findings = search.tune(gpu, 60 * minutes, workloads, done=bar.update)
    for workload, before, after, _ in findings:
        print(f"{workload}: {1e6 * before:.0f} us, now {1e6 * after:.0f} us")
    print(f"The settings are in {tuned.path(gpu)}. Another run goes on from them.")
