"""The directories of tags in a TIFF structure, which is also what EXIF is.

Maker notes hold offsets into the structure, so a library that writes it anew breaks them. Here no value is moved.
"""

import struct
from typing import NamedTuple

Buffer = bytes | bytearray | memoryview

BYTE, SHORT, LONG, UNDEFINED, SLONG, DIRECTORY = 1, 3, 4, 7, 9, 13
SIZES = dict(enumerate([1, 1, 2, 4, 8, 1, 1, 2, 4, 8, 4, 8, 4], start=1)) | {16: 8, 17: 8, 18: 8, 129: 1}
INTEGERS = {BYTE: "B", SHORT: "H", LONG: "I", 8: "h", SLONG: "i", DIRECTORY: "I", 16: "Q", 18: "Q"}


class Field(NamedTuple):
    type: int
    value: Buffer
    at: int = 0  # where the value lies, or 0 if it is inside its entry or has no place yet


class Directory(NamedTuple):
    at: int
    fields: dict[int, Field]
    next: int = 0
    size: int = 0


class Structure:
    """Reads `data` as it was given, leaving out what is damaged. Changes go to `out`."""

    def __init__(self, data: bytes) -> None:
        self.data, self.order = memoryview(data), ">" if data[:2] == b"MM" else "<"
        self.big, self.out = self.unpack("H", 2) == (43,), bytearray()
        first = self.unpack("Q", 8) if self.big else self.unpack("I", 4)
        self.root = self.read(first[0] if first and data[:2] in (b"II", b"MM") else 0)

    def unpack(self, layout: str, at: int) -> tuple[int, ...]:
        fits = 0 <= at <= len(self.data) - struct.calcsize(self.order + layout)
        return struct.unpack_from(self.order + layout, self.data, at) if fits else ()

    def read(self, at: int) -> Directory:
        counter, word, width = ("Q", "Q", 8) if self.big else ("H", "I", 4)
        if at < 8 or not (count := self.unpack(counter, at)):
            return Directory(0, {})
        fields, step, start = dict[int, Field](), 4 + 2 * width, at + struct.calcsize(counter)
        end = start + step * min(count[0], 0xFFFF, (len(self.data) - start) // step)
        for entry in range(start, end, step):
            tag, kind, number, offset = self.unpack("HH" + 2 * word, entry)
            size = number * SIZES.get(kind, 0)
            place = offset if size > width else entry + 4 + width
            if kind in SIZES and 8 <= place <= len(self.data) - size:
                fields.setdefault(tag, Field(kind, self.data[place : place + size], place * (size > width)))
        link = self.unpack(word, end)
        return Directory(at, fields, link[0] if link else 0, end - at + width * len(link))

    def numbers(self, directory: Directory, tag: int) -> tuple[int, ...]:
        if (field := directory.fields.get(tag)) is None or field.type not in INTEGERS:
            return ()
        return struct.unpack(f"{self.order}{len(field.value) // SIZES[field.type]}{INTEGERS[field.type]}", field.value)

    def number(self, directory: Directory, tag: int) -> int:
        return next(iter(self.numbers(directory, tag)), 0)

    def below(self, directory: Directory, tag: int) -> Directory:
        return self.read(self.number(directory, tag))

    def field(self, kind: int, *numbers: int) -> Field:
        return Field(kind, struct.pack(f"{self.order}{len(numbers)}{INTEGERS[kind]}", *numbers))

    def reserve(self, size: int) -> int:
        self.out += bytes(len(self.out) % 2 + size)
        return len(self.out) - size

    def write(self, fields: dict[int, Field], at: int = 0, next: int = 0) -> int:
        """A directory, by default at the end. Returns its place."""
        at, table = at or self.reserve(6 + 12 * len(fields)), struct.pack(self.order + "H", len(fields))
        for tag, (kind, value, place) in sorted(fields.items()):
            if len(value) > 4 and not place:
                place = self.reserve(len(value))
                self.out[place:] = value
            table += struct.pack(self.order + "HHI", tag, kind, len(value) // SIZES[kind])
            table += bytes(self.field(LONG, place).value if len(value) > 4 else value).ljust(4, b"\0")
        self.out[at : at + len(table) + 4] = table + self.field(LONG, next).value
        return at

    def write_root(self, fields: dict[int, Field]) -> None:
        at = self.write(fields)
        self.out[:8] = struct.pack(self.order + "2sHI", b"MM" if self.order == ">" else b"II", 42, at)

    def wipe(self, at: int, size: int) -> None:
        if at >= 8:
            self.out[at : at + size] = bytes(len(self.out[at : at + size]))

    def change(self, directory: Directory, changes: dict[int, Field | None]) -> None:
        """Replaces, or with None removes, those of the tags that the directory has. Nothing is left of old values."""
        if changed := changes.keys() & directory.fields.keys():
            for tag in changed:
                self.wipe(directory.fields[tag].at, len(directory.fields[tag].value))
            self.wipe(directory.at, directory.size)
            fields = {tag: new for tag, old in directory.fields.items() if (new := changes.get(tag, old)) is not None}
            self.write(fields, directory.at, directory.next)

    def erase(self, directory: Directory) -> None:
        for field in directory.fields.values():
            self.wipe(field.at, len(field.value))
        self.wipe(directory.at, directory.size)


def editing(data: bytes) -> Structure:
    (structure := Structure(data)).out += data
    return structure
