"""HEIC, through libheif, which applies the container's rotation. Only encoders under the GPL could write it."""

import io
from collections.abc import Callable
from typing import Any

import numpy as np
import pi_heif

from .. import colour
from ..metadata import Metadata, exif, photoshop
from ..photo import Header, Photo
from ..pixels import straightened, widened


def container(data: bytes) -> Any:
    return pi_heif.open_heif(io.BytesIO(data), convert_hdr_to_8bit=False, hdr_to_16bit=False)


def metadata_of(file: Any) -> Metadata:
    info = file.info
    points = info.get("nclx_profile")
    implied = colour.from_code_points(points["color_primaries"], points["transfer_characteristics"]) if points else b""
    records = b"".join(x["data"] for x in info["metadata"] if x["type"] == "iptc")
    icc = info.get("icc_profile") or implied
    return Metadata(exif.bare(info["exif"]), info.get("xmp") or b"", icc, photoshop.with_iptc(b"", records))


def left_out(file: Any, data: bytes) -> tuple[str, ...]:
    found = {
        "an HDR gain map": b"tmap" in data[:64] or any("gainmap" in kind for kind in file.info.get("aux", ())),
        "a depth map": file.info["depth_images"],
        "further pictures": len(file) > 1 or (b"msf1" in data[:64] and b"avis" not in data[:64]),
        "a motion clip": b"MotionPhoto" in (file.info.get("xmp") or b""),
    }
    return tuple(what for what, present in found.items() if present)


def header(file: Any, size: tuple[int, int], decode: Callable[[], Photo]) -> Header:
    transfer = file.info.get("nclx_profile", {}).get("transfer_characteristics", 0)
    return Header(*size, decode, deep=file.info["bit_depth"] > 8, alpha=file.has_alpha, transfer=transfer)


def open_(data: bytes) -> Header:
    file = container(data)

    def decode() -> Photo:
        pixels = widened(np.atleast_3d(np.asarray(file))[:, : file.size[0]], file.info["bit_depth"])
        pixels = straightened(pixels) if file.premultiplied_alpha else pixels
        return Photo(pixels[None], metadata_of(file), left_out=left_out(file, data))

    return header(file, file.size, decode)._replace(upright=True)
