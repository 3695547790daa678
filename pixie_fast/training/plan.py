"""What a run trains on, and by which recipe. One that resumes keeps what it began with."""

import warnings
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from ..data import pairs
from ..reference.encoder import DINOV2
from . import earlier, scenes
from .recipe import NAMED, SMALLEST_CROP, Recipe, combined


class Request(NamedTuple):
    """What the user chose."""

    data: Path
    targets: Path | None
    init: str | None
    recipe: str | None
    options: dict[str, Any]  # of `Recipe`
    arguments: dict[str, Any]  # of the model


class Plan(NamedTuple):
    recipe: Recipe
    data: scenes.Data
    arguments: dict[str, Any]  # of the model
    settings: dict[str, Any]  # to store


def make(request: Request, run: Path, stored: dict[str, Any]) -> Plan:
    """`stored` has the settings of the run that is in the folder already, if one is."""
    name = request.recipe or stored.get("recipe") or ("paper" if request.init is None else "fine-tune")
    resumes = name == stored.get("recipe")
    defaults = stored["defaults"] if resumes else NAMED[name]
    fits_crop = name == "fine-tune" and not resumes and "crop" not in request.options
    recipe = combined(defaults, request.options)
    least = replace(recipe, crop=SMALLEST_CROP, edge_scales=1) if fits_crop else recipe
    data = data_of_run(request.data, request.targets, run, least, stored.get("data"))
    if data.shortest_side < recipe.crop:
        defaults = defaults | {"crop": data.shortest_side}
        recipe = combined(defaults, request.options)
    origin = {"recipe": name, "defaults": defaults, "init": request.init, "data": data.fingerprint}
    arguments: dict[str, Any] = {"encoder": DINOV2} if name == "bundled" and request.init is None else {}
    arguments |= request.arguments
    if stored.get("encoder_revision") and arguments.get("encoder", stored["encoder"]) == stored["encoder"]:
        arguments["encoder_revision"] = stored["encoder_revision"]
    return Plan(recipe, data, arguments, asdict(recipe) | origin)


def data_of_run(data: Path, targets: Path | None, run: Path, recipe: Recipe, fingerprint: str | None) -> scenes.Data:
    """The training split; or the pairs that an earlier release chose, if the run began with those."""
    found: list[pairs.Pair] = []

    def as_it_began() -> scenes.Data | None:
        try:
            before = earlier.find(data, targets) if fingerprint is not None else []
            prepared = scenes.prepare(before, recipe, whole=False) if before else None
        except (OSError, ValueError):
            return None
        if prepared is None or prepared.fingerprint != fingerprint:
            return None
        if {pair.low for pair in before} != {pair.low for pair in found}:
            warnings.warn(
                f"{run} goes on with the {len(before)} pairs that an earlier release chose. A new run would "
                "take others, so check that these hold no test pictures",
                stacklevel=1,
            )
        return prepared

    try:
        if not (found := pairs.find(data, "train", targets)):
            raise ValueError(f"{data} has no folders of pairs, such as low and high. Name the targets with --targets")
        prepared = scenes.prepare(found, recipe)
    except ValueError:
        if (kept := as_it_began()) is None:
            raise
        return kept
    return (fingerprint not in (None, prepared.fingerprint) and as_it_began()) or prepared
