"""Compiles what some cases launch, for one target, and prints the findings as JSON. It runs outside the interpreter."""

import json
import sys
from dataclasses import asdict

import torch

from bench import cases, compiler, traffic
from pixie_fast import reference
from pixie_fast.evaluation import perceptual
from pixie_fast.tuning.parity import MODES


def encoder(batch, height, width):
    return cases.Case(reference.Encoder(pretrained=False), {"image": torch.rand(batch, 3, height, width)})


def lpips(batch, height, width):
    """Only the first picture takes a gradient."""
    with torch.device("cpu"):
        module = perceptual.LPIPS(pretrained=False)
    return cases.Case(module, cases.maps((batch, 3, height, width), "x", "target"), frozen=("target",))


def launches(target, mode, name, size, options, backward=True):
    with torch.device("cpu" if MODES[mode].autocast else "meta"):
        case = (cases.CASES | {"encoder": encoder, "lpips": lpips, "restormer_half": cases.half})[name](
            *size, **options
        )
    passes = [False, True] if backward and name != "encoder" else [False]  # a kernel may store more for backward
    return [x for both in passes for x in traffic.trace(case, MODES[mode], target=target, backward=both).kernels]


def main(target, jobs):
    findings = {}
    for index, job in enumerate(jobs):
        for launch in launches(target, *job):
            built = compiler.build(launch, target)
            if (code := built.hash) not in findings:
                binary = asdict(compiler.examine(launch, target)) | {
                    "assembly": None,
                    "dots": "tt.dot" in built.asm["ttir"],
                }
                findings[code] = {"kernel": launch.name, "settings": launch.settings, "job": index, **binary}
    print(json.dumps(list(findings.values())))


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
