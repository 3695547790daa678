"""`pixie-fast train`."""

import os
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Argument, Option

from ..training.recipe import NAMED, Recipe
from .options import Device, Targets

if TYPE_CHECKING:
    from ..training.run import Outcome


def panel(name: str) -> Any:
    return lambda text, **options: Option(help=text, rich_help_panel=name, hidden=True, **options)


part = panel(f"Parts of a recipe (the defaults are for {', '.join(NAMED)})")
model, operation = panel("Model"), panel("Operation (may change when a run resumes)")


def defaults(name: str) -> str:
    return ", ".join(str(getattr(Recipe(**recipe), name)) for recipe in NAMED.values())


def show_all(context: typer.Context, wanted: bool) -> None:
    if wanted:
        options: list[Any] = context.command.params
        for option in options:
            option.hidden = False
            if hasattr(Recipe, option.name):
                option.show_default = defaults(option.name)
        typer.echo(context.get_help())
        raise typer.Exit


def train(
    context: typer.Context,
    data: Annotated[Path, Argument(help="LOL-v1, LOL-v2, LSRW, or a folder with low and high.")],
    output: Annotated[Path, Option("--output", "-o", help="The run's folder. The same command resumes it.")],
    init: Annotated[str | None, Option(help="Start from these weights: bundled, a folder or a Hub id.")] = None,
    recipe: Annotated[
        Literal["paper", "bundled", "fine-tune"] | None,
        Option(
            help="The paper's, the bundled weights', or a short one.", show_default="fine-tune with --init, else paper"
        ),
    ] = None,
    steps: Annotated[int | None, Option(help="The length of the schedule.", show_default="the recipe's")] = None,
    targets: Targets = None,
    encoder: Annotated[
        str | None, Option(help="The frozen encoder's name in timm.", show_default="the recipe's")
    ] = None,
    device: Device = None,
    help_all: Annotated[
        bool, Option("--help-all", help="Show every option.", callback=show_all, is_eager=True)
    ] = False,
    batch: Annotated[int | None, part("Crops in a step, over all processes.")] = None,
    crop: Annotated[int | None, part("A crop's side.")] = None,
    lr: Annotated[float | None, part("The first learning rate.")] = None,
    final_lr: Annotated[float | None, part("Where the cosine ends.")] = None,
    lpips: Annotated[float | None, part("The weight of LPIPS beside L1.")] = None,
    ssim: Annotated[float | None, part("The weight of 1 - SSIM beside L1.")] = None,
    edges: Annotated[float | None, part("The weight of the L1 between edges.")] = None,
    edge_scales: Annotated[int | None, part("Scales of edges, each four times coarser.")] = None,
    frame: Annotated[float | None, part("The weight of a frame at the border of an even surface.")] = None,
    gt_mean: Annotated[float | None, part("The share of a wrong exposure that the loss forgives.")] = None,
    muon: Annotated[bool | None, part("Muon in place of Adam for the hidden convolutions.")] = None,
    patch_lr: Annotated[float | None, part("The share of --lr for layers that can draw a grid.")] = None,
    warmup: Annotated[int | None, part("Steps over which the learning rate rises.")] = None,
    clip: Annotated[float | None, part("The largest norm of a gradient; 0 for any.")] = None,
    ema: Annotated[float | None, part("Publish a moving average of the weights, with this decay.")] = None,
    vary_exposure: Annotated[float | None, part("The share of inputs that are partly lit.")] = None,
    whole_scenes: Annotated[float | None, part("The share of crops that are a shrunken scene.")] = None,
    smooth_scenes: Annotated[float | None, part("The share of crops blurred to a gradient.")] = None,
    whole_prompts: Annotated[float | None, part("The share prompted by the whole picture.")] = None,
    shuffle_prompts: Annotated[float | None, part("The share of shuffled token grids.")] = None,
    skies: Annotated[float | None, part("The share of crops with a bright area painted in.")] = None,
    tints: Annotated[float | None, part("The share of crops under a coloured light.")] = None,
    camera: Annotated[float | None, part("The share of inputs that are stored as by a phone.")] = None,
    night: Annotated[float | None, part("The share of scenes lit by lamps, under a night sky.")] = None,
    lit: Annotated[float | None, part("The share of inputs that are their own targets.")] = None,
    even: Annotated[float | None, part("The share of scenes that are only a dark gradient.")] = None,
    retakes: Annotated[int | None, part("Versions of a pair for each of those four.")] = None,
    holdout: Annotated[float | None, part("The share of scenes kept for validation.")] = None,
    keep_best: Annotated[bool | None, part("End on the weights that validated best.")] = None,
    seed: Annotated[int | None, part("Fixes the first weights and every sample.")] = None,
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
    bf16: Annotated[bool | None, operation("Autocast to bf16.", show_default="if the hardware has it")] = None,
    workers: Annotated[int | None, operation("Processes that read pictures.", min=0)] = None,
    validate_every: Annotated[int | None, operation("Steps between validations.", min=1)] = None,
    save_minutes: Annotated[float, operation("Minutes between checkpoints.", min=0)] = 5,
) -> None:
    """Train on pairs of dark pictures and their targets. To adapt the bundled weights to yours, give --init bundled."""
    from ..reference import Config
    from ..training import plan, run

    def given(kind: Any) -> dict[str, Any]:
        return {x.name: context.params[x.name] for x in fields(kind) if context.params.get(x.name) is not None}

    arguments = given(Config) | ({"max_prompt_tokens": None} if max_prompt_tokens == 0 else {})
    request = plan.Request(data, targets, init, recipe, given(Recipe), arguments)
    outcome = run.train(request, output, run.Operation(**given(run.Operation)))
    if os.environ.get("RANK", "0") == "0":
        report(outcome, output)
    if outcome.signal:
        raise typer.Exit(128 + outcome.signal)


def report(outcome: "Outcome", run: Path) -> None:
    step, recipe, first, best, signal = outcome
    if first is not None:
        has_ended = step == recipe.steps and not signal
        where = "at the end" if recipe.keep_best and has_ended else f"in {run / 'best'}"
        print(f"Validation PSNR: {first:.2f} dB at the start, {best:.2f} dB {where}")
        if has_ended and best - first < 0.005:
            print("Training did not improve on the first weights. More pairs or a lower --lr may help")
    print(f"At step {step} of {recipe.steps}. The weights are in {run / 'last'}")
    if signal:
        print("Stopped and saved. The same command resumes the run")
