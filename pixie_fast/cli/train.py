"""`pixie-fast train`."""

import os
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from ..training.recipe import Recipe
from .options import Targets


def panel(name: str) -> Any:
    return lambda text, **options: Option(help=text, rich_help_panel=name, **options)


recipe, model, operation = panel("Recipe"), panel("Model"), panel("Operation (may change when a run resumes)")


def train(
    context: typer.Context,
    data: Annotated[Path, Argument(help="LOL-v1, LOL-v2, LSRW, or a folder with low and high.")],
    output: Annotated[Path, Option("--output", "-o", help="The run's folder. The same command resumes it.")],
    targets: Targets = None,
    steps: Annotated[int, recipe("The length of the schedule.")] = Recipe.steps,
    batch: Annotated[int, recipe("Crops in a step, over all processes.")] = Recipe.batch,
    crop: Annotated[int, recipe("A crop's side.")] = Recipe.crop,
    lr: Annotated[float, recipe("The first learning rate.")] = Recipe.lr,
    final_lr: Annotated[float, recipe("Where the cosine ends.")] = Recipe.final_lr,
    lpips: Annotated[float, recipe("The weight of LPIPS beside L1.")] = Recipe.lpips,
    ssim: Annotated[float, recipe("The weight of 1 - SSIM beside L1.")] = Recipe.ssim,
    edges: Annotated[float, recipe("The weight of the L1 between edges.")] = Recipe.edges,
    edge_scales: Annotated[int, recipe("Scales of edges, each four times coarser.")] = Recipe.edge_scales,
    gt_mean: Annotated[float, recipe("The share of a wrong exposure that the loss forgives.")] = Recipe.gt_mean,
    muon: Annotated[bool, recipe("Muon in place of Adam for the hidden convolutions.")] = Recipe.muon,
    patch_lr: Annotated[float, recipe("The share of --lr for layers that can draw a grid.")] = Recipe.patch_lr,
    warmup: Annotated[int, recipe("Steps over which the learning rate rises.")] = Recipe.warmup,
    clip: Annotated[float, recipe("The largest norm of a gradient; 0 for any.")] = Recipe.clip,
    ema: Annotated[float, recipe("Publish a moving average of the weights, with this decay.")] = Recipe.ema,
    vary_exposure: Annotated[float, recipe("The share of inputs that are partly lit.")] = Recipe.vary_exposure,
    whole_scenes: Annotated[float, recipe("The share of crops that are a shrunken scene.")] = Recipe.whole_scenes,
    smooth_scenes: Annotated[float, recipe("The share of crops blurred to a gradient.")] = Recipe.smooth_scenes,
    whole_prompts: Annotated[float, recipe("The share prompted by the whole picture.")] = Recipe.whole_prompts,
    shuffle_prompts: Annotated[float, recipe("The share of shuffled token grids.")] = Recipe.shuffle_prompts,
    skies: Annotated[float, recipe("The share of crops with a bright area painted in.")] = Recipe.skies,
    tints: Annotated[float, recipe("The share of crops under a coloured light.")] = Recipe.tints,
    holdout: Annotated[float, recipe("The share of scenes kept for validation.")] = Recipe.holdout,
    seed: Annotated[int, recipe("Fixes the first weights and every sample.")] = Recipe.seed,
    init: Annotated[str | None, model("Start from this checkpoint's weights and options.")] = None,
    encoder: Annotated[str | None, model("The frozen encoder's name in timm.", show_default="DINOv3")] = None,
    width: Annotated[int | None, model("Channels at the finest scale.", show_default="32")] = None,
    attn_dim: Annotated[int | None, model("Channels of SCC's tokens.", show_default="16")] = None,
    max_prompt_tokens: Annotated[int | None, model("The encoder's limit; 0 for none.", show_default="8192")] = None,
    denoise: Annotated[bool | None, model("The denoising blocks.")] = None,
    mrpe: Annotated[bool | None, model("MRPE, or a 1 x 1 embedding.")] = None,
    dppb: Annotated[bool | None, model("The pixel blocks.")] = None,
    prompted: Annotated[bool | None, model("The encoder's prompt, or a learned constant.")] = None,
    continuous: Annotated[bool | None, model("Smooth modulation, or one value a patch.")] = None,
    attention: Annotated[bool | None, model("SCC in the pixel blocks.")] = None,
    until: Annotated[int | None, operation("Stop after this step.", min=1)] = None,
    device: Annotated[str | None, operation("Such as cpu or cuda.", show_default="the accelerator, if any")] = None,
    bf16: Annotated[bool | None, operation("Autocast to bf16.", show_default="if the hardware has it")] = None,
    workers: Annotated[int | None, operation("Processes that read pictures.", min=0)] = None,
    validate_every: Annotated[int, operation("Steps between validations.", min=1)] = 2000,
    save_minutes: Annotated[float, operation("Minutes between checkpoints.", min=0)] = 5,
) -> None:
    """Train on pairs of dark pictures and their targets, by default with the paper's recipe."""
    from ..reference import Config
    from ..training import run

    def given(kind: Any) -> dict[str, Any]:
        return {x.name: context.params[x.name] for x in fields(kind) if context.params.get(x.name) is not None}

    arguments = given(Config) | ({"max_prompt_tokens": None} if max_prompt_tokens == 0 else {})
    step, signal = run.train(
        data, targets, output, Recipe(**given(Recipe)), arguments, init, run.Operation(**given(run.Operation))
    )
    if os.environ.get("RANK", "0") == "0":
        print(f"At step {step} of {steps}. The weights are in {output / 'last'}")
        if signal:
            print("Stopped and saved. The same command resumes the run")
    if signal:
        raise typer.Exit(128 + signal)
