"""Camera raw, developed by LibRaw to 16-bit sRGB with the camera's white balance, and no brighter than it was shot."""

import io
import struct
from contextlib import suppress
from dataclasses import replace

from .. import colour
from ..metadata import Metadata, exif, xmp
from ..metadata.directories import SHORT, UNDEFINED, Field, Structure
from ..photo import Header, Photo
from ..pixels import Unsupported
from . import jpeg, tiff

try:
    import rawpy
except ImportError as error:
    raise Unsupported("camera raw needs the `raw` extra: in the checkout, run pip install '.[raw]'") from error

ORIENTATIONS = (1, 2, 4, 3, 5, 8, 6, 7)  # by LibRaw's flip
DNG_PRIVATE, CFA_PATTERN = 50740, 0xA302


def open_(data: bytes) -> Header:
    try:
        raw = rawpy.imread(io.BytesIO(data))
    except rawpy.LibRawFileUnsupportedError as error:
        raise Unsupported("it is damaged, or a kind of camera raw that LibRaw does not know") from error

    def decode() -> Photo:
        with raw:
            metadata = metadata_of(data, raw)
            pixels = raw.postprocess(
                use_camera_wb=True,
                no_auto_bright=True,
                adjust_maximum_thr=0,
                gamma=(2.4, 12.92),
                output_bps=16,
                user_flip=0,
            )
        return Photo(pixels[None], metadata)

    sizes = raw.sizes
    return Header(sizes.width, sizes.height, decode, deep=True, orientation=ORIENTATIONS[sizes.flip % 8])


def box(data: bytes, name: bytes, skip: int = 4) -> bytes:
    """The content of one near the start of a CR3. Its size stands `skip` bytes before `name`."""
    at = data.find(name, 0, 1 << 20)
    return data[at + len(name) : at - skip + int.from_bytes(data[at - skip : at - skip + 4])] if at >= skip else b""


def metadata_of(data: bytes, raw: "rawpy.RawPy") -> Metadata:
    said, source = Metadata(), Structure(data)
    if data[4:12] == b"ftypcrx ":  # each directory is a structure of its own
        source, photo, note, place = (Structure(box(data, b"CMT%d" % number)) for number in (1, 2, 3, 4))
        tree = exif.tree_of(source) | {exif.EXIF: exif.described(photo.root), exif.GPS: exif.described(place.root)}
        if note.root.at:
            tree[exif.EXIF][exif.MAKER_NOTE] = Field(UNDEFINED, note.data[note.root.at :], note.root.at)
        said = Metadata(xmp=box(data, xmp.BOX, 8))
    elif source.root.fields and data[:3] != b"IIU":
        tree = exif.tree_of(source)
        said = tiff.metadata_of(source, {exif.EXIF: {}})
        if (private := source.root.fields.get(DNG_PRIVATE)) and private.value[:10] == b"Adobe\0MakN":
            size, _, at = struct.unpack_from(">I2sI", private.value, 10)  # where the camera had it
            tree[exif.EXIF].setdefault(exif.MAKER_NOTE, Field(UNDEFINED, private.value[20 : 14 + size], at))
    else:  # Fujifilm and Panasonic describe the photo in its preview
        with suppress(rawpy.LibRawError, SyntaxError):
            said = jpeg.metadata_of(jpeg.File(io.BytesIO(bytes(raw.extract_thumb().data))))
        tree = exif.tree_of(source := Structure(said.exif))
    tree[exif.EXIF].pop(CFA_PATTERN, None)
    tree[exif.EXIF][exif.COLOUR_SPACE], tree[exif.INTEROPERABILITY] = source.field(SHORT, 1), {}
    packet = xmp.without(said.xmp, xmp.RAW_SETTINGS)  # which an editor would apply to the result
    return replace(said, exif=exif.assemble(source, tree), xmp=packet, icc=colour.profile(colour.SRGB), other_chunks=())
