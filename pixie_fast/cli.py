"""The `pixie-fast` command. Each subcommand imports what it needs when it runs."""

import os
import sys
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Argument, Option

from .training.recipe import Recipe

if TYPE_CHECKING:
    from .enhancing.engine import Engine

SAMPLE = Path(__file__).with_name("sample.jpg")

app = typer.Typer(
    help="PixIE, a low-light image enhancer.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Targets = Annotated[Path | None, Option(help="A folder of targets. DATA is then the folder of dark pictures.")]
Weights = Annotated[str | None, Option(help="A checkpoint's folder or Hub id.", show_default="the bundled weights")]
Device = Annotated[str | None, Option(help="Such as cpu, cuda or mps.", show_default="the accelerator, if any")]


def panel(name: str) -> Any:
    return lambda text, **options: Option(help=text, rich_help_panel=name, **options)


recipe, model, operation = panel("Recipe"), panel("Model"), panel("Operation (may change when a run resumes)")


@app.command()
def enhance(
    output: Annotated[Path, Option("--output", "-o", help="A folder; or for one photo, a file.")],
    inputs: Annotated[list[Path] | None, Argument(metavar="INPUT", help="Photos, or folders of them.")] = None,
    sample: Annotated[bool, Option("--sample", help="Enhance the bundled sample photo.")] = False,
    compare: Annotated[bool, Option("--compare", help="Also write NAME-compare, with before and after.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace existing outputs, but never an input.")] = False,
    weights: Weights = None,
    encoder: Annotated[str | None, Option(help="With no network: local-dir:FOLDER, a copy of the encoder.")] = None,
    device: Device = None,
    precision: Annotated[Literal["auto", "fp32", "bf16", "fp16"], Option(help="Of the arithmetic.")] = "auto",
) -> None:
    """Brighten photos: JPEG, PNG, TIFF, BMP and WebP, of up to 120 megapixels."""
    from .enhancing import plan, run

    def start() -> "Engine":
        os.environ.setdefault("HF_HUB_VERBOSITY", "error")  # with no network it logs every retry
        from . import EncoderUnavailableError, devices
        from .enhancing import api, engine

        try:
            return engine.Engine(api.load(weights, devices.choose(device), encoder), precision)
        except EncoderUnavailableError as error:
            cause = str(error.__cause__).strip().partition("\n")[0]
            raise OSError(
                "The encoder could not be downloaded or read. Check the network, or pass --encoder local-dir:FOLDER "
                f"with a copy of its Hub repository. Cause: {cause}"
            ) from error

    if not (inputs := (inputs or []) + [SAMPLE] * sample):
        raise ValueError("Name a photo or a folder, or try --sample")
    jobs = plan.plan(inputs, output, compare)
    if jobs[0].output == output and not overwrite and all(path.exists() for path in jobs[0].outputs):
        raise FileExistsError(f"{output} exists: pass --overwrite to replace it")
    tally = run.enhance_files(jobs, overwrite, start)
    print(f"{tally}. The output is {output}" if tally.done or tally.kept else tally)
    if tally.failed:
        raise typer.Exit(1)


@app.command()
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
    from .reference import Config
    from .training import run

    def given(kind: Any) -> dict[str, Any]:
        return {x.name: context.params[x.name] for x in fields(kind) if context.params.get(x.name) is not None}

    arguments = given(Config) | ({"max_prompt_tokens": None} if max_prompt_tokens == 0 else {})
    step = run.train(
        data, targets, output, Recipe(**given(Recipe)), arguments, init, run.Operation(**given(run.Operation))
    )
    if os.environ.get("RANK", "0") == "0":
        print(f"At step {step} of {steps}. The weights are in {output / 'last'}")


@app.command()
def evaluate(
    data: Annotated[Path, Argument(help="A data set, whose test split is used, or a folder of pictures.")],
    weights: Weights = None,
    outputs: Annotated[Path | None, Option(help="Score these pictures, from any method, and run no model.")] = None,
    targets: Targets = None,
    lpips: Annotated[bool, Option(help="LPIPS needs VGG's weights from the Hugging Face Hub.")] = True,
    json: Annotated[Path | None, Option(help="Also write the scores to this new file.")] = None,
    device: Device = None,
) -> None:
    """Score each image: PSNR, SSIM and LPIPS, plain and GT-mean; or with no targets, NIQE and CLIP-IQA."""
    import rich

    from . import devices, files
    from .evaluation import report, run

    if json is not None and json.exists():
        raise FileExistsError(f"{json} exists: name a new file")
    scores = run.evaluate(data, targets, weights, outputs, lpips, devices.choose(device))
    rich.print(report.table(scores))
    if json is not None:
        with files.staged(json) as path:
            path.write_text(report.as_json(scores))


def main() -> None:
    try:
        app(prog_name="pixie-fast")
    except (OSError, ValueError, FloatingPointError, MemoryError) as error:
        sys.exit(f"Error: {error}")
