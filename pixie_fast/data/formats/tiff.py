"""TIFF. tifffile gives the samples as they are stored, and this says what they mean."""

import io
import itertools
from contextlib import suppress
from dataclasses import replace
from typing import Any

import imagecodecs
import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, RESUNIT

from ..metadata import Metadata, exif, photoshop, resolution
from ..metadata.directories import Structure
from ..photo import Header, Photo
from ..pixels import (
    Unsupported,
    colours,
    converted,
    full_scale,
    inks_to_srgb,
    profile_space,
    straightened,
    upright,
    widened,
)
from . import module

DESCRIPTION, INK_SET, DNG_VERSION = 270, 332, 50706
OVERSHOOT = 0.25  # of floats past 0 and 1, as resampling and sharpening leave it
PER_INCH = {RESUNIT.INCH: 1, RESUNIT.CENTIMETER: 2.54}
LAB = (PHOTOMETRIC.CIELAB, PHOTOMETRIC.ICCLAB)
COLOURS = {
    **dict.fromkeys([PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.PALETTE], 1),
    **dict.fromkeys([PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR, *LAB], 3),
    PHOTOMETRIC.SEPARATED: 4,
}


def open_(data: bytes) -> Header:
    pages: Any = tifffile.TiffFile(io.BytesIO(data)).pages
    if DNG_VERSION in pages.first.tags:
        return module("raw").open_(data)
    first = {x.offset: x for x in itertools.islice(pages, 32)}  # a damaged chain of them may be a loop
    page, *others = [x for x in first.values() if not x.is_reduced and not x.is_mask] or [pages.first]
    if page.samplesperpixel > 8 or page.imagedepth > 1:
        raise Unsupported(f"it has {page.samplesperpixel * page.imagedepth} channels or slices, and is not a photo")
    return Header(page.imagewidth, page.imagelength, lambda: decode(data, page), pages=1 + len(others))


def metadata_of(tiff: Structure, tree: exif.Tree) -> Metadata:
    def content(tag: int) -> bytes:
        return bytes(tiff.root.fields[tag].value) if tag in tiff.root.fields else b""

    resources = photoshop.with_iptc(content(exif.PHOTOSHOP), content(exif.IPTC))
    return Metadata(exif.assemble(tiff, tree), content(exif.XMP), content(exif.ICC), resources)


def decode(data: bytes, page: Any) -> Photo:
    end = max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=False)), default=0)
    if end > len(data) and page.compression != COMPRESSION.NONE:  # some codecs would fill in the rest
        raise EOFError("the file ends before its pixels do")
    tree = exif.tree_of(tiff := Structure(data))
    if page.is_shaped or page.is_imagej or page.is_ome:  # programs' accounts of the old layout
        tree[exif.ROOT].pop(DESCRIPTION, None)
    metadata, count = metadata_of(tiff, tree), COLOURS.get(page.photometric, 0)
    with suppress(ArithmeticError, TypeError, ValueError, KeyError):  # no unit, or damaged tags
        metadata = replace(metadata, dpi=resolution(*(x * PER_INCH[page.resolutionunit] for x in page.resolution)))
    is_jpeg = page.compression == COMPRESSION.JPEG and page.planarconfig == 1
    if not count or page.compression == COMPRESSION.OJPEG or (page.photometric == PHOTOMETRIC.YCBCR and not is_jpeg):
        return Photo(by_libtiff(data, page)[None], metadata)
    if page.samplesperpixel < count or page.tags.valueof(INK_SET, 1) != 1:
        raise Unsupported("its channels are not grey, RGB, Lab or CMYK")
    planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # [planes, H, W, samples in each]
    samples = np.moveaxis(planes, 0, -1).reshape(*planes.shape[1:3], -1)
    kinds = page.extrasamples or (EXTRASAMPLE.UNASSALPHA,) * (samples.shape[2] == count + 1)
    alphas = [count + i for i, kind in enumerate(kinds) if kind != EXTRASAMPLE.UNSPECIFIED][:1]
    left_out = ("further channels",) * (samples.shape[2] > count + len(alphas))
    bits = page.bitspersample if isinstance(page.bitspersample, int) else 8  # tifffile has widened RGB565
    pixels = scaled(samples[..., [*range(count), *alphas]] if left_out else samples, bits)
    if alphas and kinds[alphas[0] - count] == EXTRASAMPLE.ASSOCALPHA:
        pixels = straightened(pixels)
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        pixels = np.dstack([full_scale(pixels.dtype) - pixels[..., :1], pixels[..., 1:]])
    elif page.photometric == PHOTOMETRIC.PALETTE:
        table = page.colormap.T if page.colormap.max() > 255 else page.colormap.T * 257  # as old programs wrote it
        rgb = (table >> 8).astype(np.uint8) if pixels.dtype == np.uint8 else table
        pixels = np.dstack([rgb[samples[..., 0].astype(np.intp)], pixels[..., 1:]])
    elif page.photometric == PHOTOMETRIC.SEPARATED:
        pixels = np.dstack([from_inks(pixels[..., :4], metadata.icc), pixels[..., 4:]])
    elif page.photometric in LAB:
        pixels = np.dstack([from_lab(pixels[..., :3], page.photometric == PHOTOMETRIC.CIELAB), pixels[..., 3:]])
        metadata = replace(metadata, icc=b"")
    return Photo(pixels[None], metadata, left_out=left_out)


def by_libtiff(data: bytes, page: Any) -> NDArray:
    """YCbCr and LogLuv, as RGB. It applies the flips of an orientation, so they are undone."""
    if page.photometric not in (PHOTOMETRIC.YCBCR, PHOTOMETRIC.LOGL, PHOTOMETRIC.LOGLUV):
        raise Unsupported(f"its colour mode, {getattr(page.photometric, 'name', page.photometric)}, is not supported")
    pixels = imagecodecs.tiff_decode(data, page.index, asrgb=True)[..., :3]
    return upright(pixels, (int(page.tags.valueof(exif.ORIENTATION, 1)) - 1) % 4 + 1)


def from_inks(inks: NDArray, profile: bytes) -> NDArray:
    if inks.dtype == np.uint8:  # as from any other format
        (image := Image.frombytes("CMYK", inks.shape[1::-1], inks.tobytes())).info["icc_profile"] = profile
        return np.asarray(inks_to_srgb(image))
    if profile_space(profile) == b"CMYK":
        return converted(to_srgb(converted(inks, np.uint16), profile, "cmyk"), inks.dtype)
    paper = 1 - converted(inks, np.float32)
    return converted(paper[..., :3] * paper[..., 3:], inks.dtype)


def to_srgb(samples: NDArray, profile: bytes, space: str) -> NDArray:
    samples, srgb = np.ascontiguousarray(samples), imagecodecs.cms_profile("srgb")
    return imagecodecs.cms_transform(samples, profile, srgb, colorspace=space, outcolorspace="rgb", outdtype="uint16")


def from_lab(samples: NDArray, is_signed: bool) -> NDArray:
    """To sRGB. libtiff's own conversion leaves the white of D50, which is yellow there."""
    unit = converted(samples, np.float32)
    opposed = (unit[..., 1:] * (255 if samples.dtype == np.uint8 else 65535 / 256) + 128 * is_signed) % 256 - 128
    lab = np.dstack([100 * unit[..., :1], opposed])
    return converted(to_srgb(lab, imagecodecs.cms_profile("lab4"), "lab"), samples.dtype)


def scaled(samples: NDArray, bits: int) -> NDArray:
    """To uint8, uint16 or float32. A file whose white cannot be told is refused."""
    if samples.dtype.kind in "bu" and samples.dtype.itemsize <= 2:
        return widened(samples, bits)
    if samples.dtype.kind == "c":
        raise Unsupported("its samples are complex numbers")
    least, most = samples.min(), samples.max()
    if samples.dtype.kind == "f":
        if not -OVERSHOOT <= least <= most <= 1 + OVERSHOOT:
            raise Unsupported(f"floating-point samples must lie in [0, 1], but its own span [{least:.4g}, {most:.4g}]")
        return samples.astype(np.float32).clip(0, 1)
    if least < 0 or (samples.dtype.itemsize > 2 and 0 < most < 256):
        raise Unsupported(f"its {samples.dtype} samples span [{least}, {most}], so their black and white are unknown")
    if samples.dtype.itemsize > 2 and most < 2**16:  # as Pillow saves its mode I
        return samples.astype(np.uint16)
    return (samples * (65535 / (2 ** (bits - (samples.dtype.kind == "i")) - 1))).round().astype(np.uint16)


def encode(photo: Photo) -> bytes:
    pixels, said = photo.pixels, photo.metadata
    records = photoshop.iptc(said.photoshop)
    blocks = {exif.XMP: said.xmp, exif.IPTC: records, exif.PHOTOSHOP: said.photoshop, exif.ICC: said.icc}
    tifffile.imwrite(
        buffer := io.BytesIO(),
        pixels[..., 0] if pixels.shape[2] == 1 else pixels,
        byteorder=">" if said.exif.startswith(b"MM") else "<",
        photometric="rgb" if colours(pixels.shape[2]) == 3 else "minisblack",
        planarconfig="contig" if pixels.shape[2] > 1 else None,
        extrasamples=["unassalpha"] * (pixels.shape[2] in (2, 4)),
        compression="zlib",
        compressionargs={"level": 1},
        predictor=pixels.dtype.kind != "f",
        resolution=said.dpi,
        extratags=[(tag, 7 if tag in (exif.ICC, exif.IPTC) else 1, len(x), x, True) for tag, x in blocks.items() if x],
        metadata=None,
        software=False,
        maxworkers=1,
    )
    return exif.into_tiff(said.exif, buffer.getvalue()) if said.exif else buffer.getvalue()
