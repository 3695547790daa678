"""Edits EXIF in place, and moves it into and out of TIFF files."""

from collections.abc import Collection

from ..pixels import upright_point
from .directories import DIRECTORY, LONG, SHORT, SLONG, Directory, Field, Structure, editing

Tree = dict[int, dict[int, Field]]  # each directory, by the tag that points to it

PREFIX = b"Exif\0\0"
ORIENTATION, XMP, IPTC, PHOTOSHOP, ICC = 0x112, 0x2BC, 0x83BB, 0x8649, 0x8773
ROOT, EXIF, GPS, INTEROPERABILITY = 0, 0x8769, 0x8825, 0xA005  # directories
MAKER_NOTE, MAKER_NOTE_SHIFT, COLOUR_SPACE = 0x927C, 0xEA1D, 0xA001
STRIPS, STRIP_SIZES, THUMBNAIL, THUMBNAIL_SIZE = 0x111, 0x117, 0x201, 0x202
SUBJECT = (0x9214, 0xA214)  # a point, and perhaps a diameter or a width and height
GEOTIFF = (33550, 33922, 34264, 34735, 34736, 34737)
# How a TIFF or raw file stores its pixels, and the tags that travel apart from EXIF.
STORAGE = {
    *range(254, 267), STRIPS, *range(277, 282), 284, *range(288, 294), 297, 317, *range(320, 326), 330,  # TIFF's
    *range(332, 348), 400, *range(512, 533), *range(32995, 32999), 37724, 42112, 42113, 50674,  # its extensions'
    33421, 33422, 37398, *range(50706, 53000),  # raw files'
    XMP, IPTC, PHOTOSHOP, ICC,
} - {50708, 50709, 50735, 50736, 50827}  # which name the camera, the lens and the original  # fmt: skip
FARTHEST_NOTE = 1 << 20  # to keep a later maker note in its place would take too many zeros before it


def bare(data: bytes | None) -> bytes:
    """Without the prefixes that some containers put before it. Empty if it is not EXIF."""
    data = bytes(data or b"").removeprefix(PREFIX).removeprefix(PREFIX)
    return data if Structure(data).root.fields and data[2:4] in (b"*\0", b"\0*") else b""


def orientation(data: bytes) -> int:
    """0 if it names none."""
    exif = Structure(data)
    return value if 1 <= (value := exif.number(exif.root, ORIENTATION)) <= 8 else 0


def says_adobe_rgb(data: bytes) -> bool:
    """Cameras mark it so, and embed no profile."""
    exif = Structure(data)
    photo = exif.below(exif.root, EXIF)
    index, space = exif.below(photo, INTEROPERABILITY).fields.get(1), exif.number(photo, COLOUR_SPACE)
    return space == 2 or (space != 1 and index is not None and index.value[:3] == b"R03")


def turned(data: bytes, orientation: int, width: int, height: int) -> bytes:
    exif = editing(without_thumbnail(data))
    if exif.number(exif.root, ORIENTATION) > 1:
        exif.change(exif.root, {ORIENTATION: exif.field(SHORT, 1)})
    photo, moved = exif.below(exif.root, EXIF), dict[int, Field | None]()
    for tag in SUBJECT if orientation > 1 else ():
        if len(area := exif.numbers(photo, tag)) >= 2:
            x, y = upright_point(area[0], area[1], orientation, width, height)
            area = (int(x), int(y), *area[2:][:: -1 if orientation > 4 else 1])
            moved[tag] = exif.field(SHORT, *area) if 0 <= min(area) <= max(area) < 2**16 else None
    exif.change(photo, moved)
    return bytes(exif.out)


def without_thumbnail(data: bytes) -> bytes:
    exif = editing(data)
    photo = exif.below(exif.root, EXIF)
    if not exif.root.next or exif.root.next in (exif.root.at, photo.at, exif.number(exif.root, GPS)):
        return data
    thumbnail = exif.read(exif.root.next)
    exif.wipe(exif.root.at + exif.root.size - 4, 4)
    exif.wipe(thumbnail.at, thumbnail.size)  # but not its values, which it may share with the picture
    for places, sizes in ((THUMBNAIL, THUMBNAIL_SIZE), (STRIPS, STRIP_SIZES)):
        for at, size in zip(exif.numbers(thumbnail, places), exif.numbers(thumbnail, sizes), strict=False):
            exif.wipe(at, size)
    return bytes(exif.out)


def sized(data: bytes, width: int, height: int) -> bytes:
    exif = editing(data)
    for directory, tags in ((exif.root, (0x100, 0x101)), (exif.below(exif.root, EXIF), (0xA002, 0xA003))):
        sides = zip(tags, (width, height), strict=True)
        exif.change(directory, {tag: exif.field(LONG, x) for tag, x in sides if exif.number(directory, tag) != x})
    return bytes(exif.out)


def without(data: bytes, *tags: int) -> bytes:
    exif = editing(data)
    for directory in (exif.root, exif.below(exif.root, EXIF)):
        if GPS in tags:
            exif.erase(exif.below(directory, GPS))
        exif.change(directory, dict.fromkeys(tags))
    return bytes(exif.out)


def without_position(data: bytes) -> bytes:
    return without(data, GPS, XMP, *GEOTIFF)


def assemble(source: Structure, tree: Tree) -> bytes:
    """EXIF in the byte order of `source`. The maker note keeps its offset, or a tag says how far it moved."""
    note = tree[EXIF].get(MAKER_NOTE)
    tree = {tag: {x: field._replace(at=0) for x, field in fields.items()} for tag, fields in tree.items()}
    if note is None or not note.at:
        return laid_out(source, tree, 8) if any(tree.values()) else b""
    if note.at > FARTHEST_NOTE:
        shift = source.number(Directory(0, tree[EXIF]), MAKER_NOTE_SHIFT) + 8 - note.at
        tree[EXIF][MAKER_NOTE_SHIFT], note = source.field(SLONG, max(shift, -(2**31))), note._replace(at=8)
    tree[EXIF][MAKER_NOTE], end = note, note.at + len(note.value)
    if len(data := laid_out(source, tree, 8)) > note.at:  # best before the note, for readers that stop at 64 kB
        data = laid_out(source, tree, end)
    return data[: note.at].ljust(note.at, b"\0") + note.value + data[end:]


def laid_out(source: Structure, tree: Tree, start: int) -> bytes:
    source.out = bytearray(start)
    for tag, parent in ((INTEROPERABILITY, EXIF), (EXIF, ROOT), (GPS, ROOT)):
        if tree.get(tag):
            tree[parent][tag] = source.field(LONG, source.write(tree[tag]))
    source.write_root(tree[ROOT])
    return bytes(source.out)


def described(directory: Directory, skip: Collection[int] = ()) -> dict[int, Field]:
    """Without pointers, and without the types that only BigTIFF has."""
    skip = {*skip, EXIF, GPS, INTEROPERABILITY}
    return {tag: x for tag, x in directory.fields.items() if tag not in skip and x.type not in (DIRECTORY, 16, 17, 18)}


def tree_of(tiff: Structure) -> Tree:
    photo = tiff.below(tiff.root, EXIF)
    return {
        ROOT: described(tiff.root, STORAGE),
        EXIF: described(photo),
        GPS: described(tiff.below(tiff.root, GPS)),
        INTEROPERABILITY: described(tiff.below(photo, INTEROPERABILITY)),
    }


def into_tiff(data: bytes, file: bytes) -> bytes:
    """A TIFF of the same byte order, moved to behind the EXIF, whose offsets therefore hold."""
    exif, tiff = editing(data), Structure(file)
    shift = exif.reserve(0)
    exif.out += file
    fields = {tag: x._replace(at=x.at and x.at + shift) for tag, x in tiff.root.fields.items()}
    fields[STRIPS] = exif.field(LONG, *(at + shift for at in tiff.numbers(tiff.root, STRIPS)))
    exif.write_root(fields | {tag: x for tag, x in exif.root.fields.items() if tag not in STORAGE})
    return bytes(exif.out)
