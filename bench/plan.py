"""Which measurements a run takes, and in what order."""

from dataclasses import dataclass

from .cases import CASES

OURS = "pixie_fast"
EAGER = ("eager", "eager-channels-last")
KEPT = "compile-keeping-memory"
COMPILED = ("compile", "compile-nchw", "max-autotune", KEPT)
RUNTIMES = ("openvino", "onnxruntime")
VARIANTS = (OURS, *EAGER, *COMPILED, *RUNTIMES)
# `model_with_encoder` between two arrays on the host, and in a training step. Each has one pass: is it backward?
COMMANDS = {"enhance": False, "step": True}
NAMES = (*CASES, *COMMANDS)
QUICK = tuple(name for name in CASES if name != "restormer")
Size = tuple[int, int, int]  # batch, height, width


@dataclass(frozen=True)
class Workload:
    case: str
    size: Size
    backward: bool

    def __str__(self) -> str:
        return f"{self.case} {'x'.join(map(str, self.size))} {'forward+backward' if self.backward else 'forward'}"


def is_whole(case: str) -> bool:
    """Whether it is the whole model, and is measured in both passes or trained."""
    return case.startswith("model") or case in ("step", "restormer")


def default_sizes(case: str, backward: bool, gpu: bool, quick: bool) -> list[Size]:
    if case == "enhance":
        return [(1, 400, 600)]
    if case == "restormer":
        return [(8 if gpu else 1, 128, 128) if backward else (1, 720, 1280) if gpu else (1, 256, 256)]
    if not is_whole(case):
        return [(1, 1088, 1920) if gpu else (1, 256, 256) if quick else (1, 448, 640)]
    if quick and not gpu:
        return [(1, 128, 128)]
    if backward:
        return [(8 if gpu else 2, 256, 256)]
    return [(1, 1080, 1920), (1, 400, 600)] if gpu and not quick else [(1, 400, 600)]


def workloads(cases: list[str], passes: list[bool], sizes: list[Size], gpu: bool, quick: bool) -> list[Workload]:
    return [
        Workload(case, each, backward)
        for case in cases or (NAMES if gpu and not quick else QUICK if quick else CASES)
        for backward in passes
        if COMMANDS.get(case, backward) == backward
        for each in sizes or default_sizes(case, backward, gpu, quick)
    ]


def schedule(work: list[Workload], variants: list[str], gpu: bool, quick: bool) -> list[tuple[Workload, str]]:
    """Cheap and central measurements first, so that a run that is cut short still has them."""
    jobs = [(each, variant) for each in work for variant in variants or VARIANTS]
    if not variants:
        jobs = [job for job in jobs if wanted(*job, gpu, quick)]

    def rank(job: tuple[Workload, str]) -> tuple[int, bool, bool]:
        each, variant = job
        if variant in (OURS, *EAGER):
            return -1, variant != OURS and not gpu, False
        return VARIANTS.index(variant), each.case in ("model", "step") and gpu, is_whole(each.case)

    return sorted(jobs, key=rank)


def wanted(workload: Workload, variant: str, gpu: bool, quick: bool) -> bool:
    """Compiling backward passes and the whole model takes minutes. Some baselines are for a GPU or a CPU alone."""
    if variant == KEPT or variant in RUNTIMES:
        return not gpu and not quick and (variant == KEPT or (workload.case == "model" and not workload.backward))
    if quick:
        return variant not in COMPILED or (variant == "compile" and not (workload.backward or is_whole(workload.case)))
    return gpu or variant != "max-autotune"
