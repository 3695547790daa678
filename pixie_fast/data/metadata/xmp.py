"""Edits XMP. A packet that needs no change keeps its bytes."""

import hashlib
import re
from collections.abc import Callable, Iterator
from typing import Any
from xml.dom import minidom
from xml.parsers.expat import ExpatError

from ..pixels import upright_point

Node = Any  # an element or an attribute: a property may be either

BOX = bytes.fromhex("be7acfcb97a942e89c71999491e3afac")  # its identifier in MP4 and CR3
RDF = "http://www.w3.org/1999/02/22-rdf-syntax-ns#"
TIFF, EXIF = "http://ns.adobe.com/tiff/1.0/", "http://ns.adobe.com/exif/1.0/"
NOTE, AREA = "http://ns.adobe.com/xmp/note/", "http://ns.adobe.com/xmp/sType/Area#"
RAW_SETTINGS = re.compile("camera-raw-settings")
# By namespace and name: previews, gain and depth maps, and pointers to what followed the picture in its file.
STALE = re.compile(
    r"xap/1.0/Thumbnails|hdr-gain-map|HDRGainMap|HDRToneMap|pixeldatainfo|google.com/photos/(dd/|1.0/(container|image|"
    r"depthmap|audio)|1.0/camera/(MotionPhoto|MicroVideo))|HasExtendedXMP"
)
POSITION = re.compile(r"(?:^|[/#:])(?:gps|absolutealtitude)[^/]*$|(?:latitude|longt?itude)[^/]*$", re.IGNORECASE)


def parse(packet: bytes) -> Any:
    """None if it is not XML. Writers pad it with zeros, and some use Latin-1."""
    packet = packet if b"<\0" in packet[:16] else packet[packet.find(b"<") : packet.rfind(b">") + 1]
    for text in (packet, packet.decode("latin-1")):
        try:
            return minidom.parseString(text)
        except (ExpatError, LookupError, ValueError):
            continue
    return None


def serialise(document: Any) -> bytes:
    return "".join(node.toxml() for node in document.childNodes).encode()


def name(node: Node) -> str:
    return f"{node.namespaceURI}{node.localName}"


def members(element: Node) -> list[Node]:
    attributes = [x for x in element.attributes.values() if x.prefix not in ("xmlns", "xml") and x.name != "xmlns"]
    return attributes + [x for x in element.childNodes if x.nodeType == x.ELEMENT_NODE]


def properties(document: Any) -> Iterator[Node]:
    return (node for element in document.getElementsByTagName("*") for node in members(element))


def holder(node: Node) -> Node:
    """The node whose `nodeValue` is the property's."""
    if node.nodeType == node.ATTRIBUTE_NODE:
        return node
    return node.firstChild or node.appendChild(node.ownerDocument.createTextNode(""))


def remove(node: Node) -> None:
    if node.nodeType == node.ATTRIBUTE_NODE:
        node.ownerElement.removeAttributeNode(node)
    else:
        node.parentNode.removeChild(node)


def edited(packet: bytes, edit: Callable[[Any], None], unreadable: bytes) -> bytes:
    if (document := parse(packet)) is None:
        return unreadable
    before = serialise(document)
    edit(document)
    return packet if (after := serialise(document)) == before else after


def without(packet: bytes, pattern: re.Pattern[str], unreadable: bytes = b"") -> bytes:
    def edit(document: Any) -> None:
        for node in properties(document):
            if pattern.search(name(node)):
                remove(node)
        for element in document.getElementsByTagName("*"):  # viewers look for a gain map's namespace as plain text
            for node in [x for x in element.attributes.values() if x.prefix == "xmlns" and pattern.search(x.value)]:
                remove(node)

    return edited(packet, edit, unreadable)


def without_position(packet: bytes) -> bytes:
    return without(packet, POSITION)


def with_values(packet: bytes, values: dict[str, int]) -> bytes:
    """Sets those of the properties that it has."""

    def edit(document: Any) -> None:
        for node in properties(document):
            if name(node) in values:
                holder(node).nodeValue = str(values[name(node)])

    return edited(packet, edit, packet)


def orientation(packet: bytes) -> int:
    """0 if it names none."""
    nodes = properties(document) if b"Orientation" in packet and (document := parse(packet)) else ()
    text = next((str(holder(x).nodeValue).strip() for x in nodes if name(x) == TIFF + "Orientation"), "")
    return int(text) if re.fullmatch("[1-8]", text) else 0


def turned(packet: bytes, orientation: int) -> bytes:
    def turn_regions(document: Any) -> None:
        """Such as named faces, by their centres and sides as shares of the picture."""
        for element in document.getElementsByTagName("*"):
            area = {x.localName: holder(x) for x in members(element) if x.namespaceURI == AREA}
            if all(key in area and re.fullmatch(r"\d*\.?\d+", str(area[key].nodeValue)) for key in "xy"):
                point = upright_point(float(area["x"].nodeValue), float(area["y"].nodeValue), orientation, 1, 1)
                area["x"].nodeValue, area["y"].nodeValue = (f"{x:.6f}" for x in point)
            sides = area or {x.localName: holder(x) for x in members(element) if "/Dimensions#" in name(x)}
            if orientation > 4 and {"w", "h"} <= sides.keys():
                sides["w"].nodeValue, sides["h"].nodeValue = sides["h"].nodeValue, sides["w"].nodeValue

    misleads = STALE.search(text := packet.decode("latin-1")) or "tiff:Orientation" in text
    packet = with_values(without(packet, STALE, b"" if misleads else packet), {TIFF + "Orientation": 1})
    return edited(packet, turn_regions, packet) if orientation > 1 else packet


def sized(packet: bytes, width: int, height: int) -> bytes:
    widths = dict.fromkeys([TIFF + "ImageWidth", EXIF + "PixelXDimension"], width)
    return with_values(packet, widths | dict.fromkeys([TIFF + "ImageLength", EXIF + "PixelYDimension"], height))


def descriptions(document: Any) -> list[Node]:
    return [x for x in document.getElementsByTagNameNS(RDF, "Description") if name(x.parentNode) == RDF + "RDF"]


def joined(packet: bytes, extension: bytes) -> bytes:
    """One packet from the two in which a JPEG keeps a long one."""

    def edit(document: Any) -> None:
        more = parse(extension)
        for root in document.getElementsByTagNameNS(RDF, "RDF")[:1] if more else ():
            for description in descriptions(more):
                for above in (description.parentNode, more.documentElement):
                    for key, value in above.attributes.items():
                        if key.startswith("xmlns:") and not description.hasAttribute(key):
                            description.setAttribute(key, value)
                root.appendChild(document.importNode(description, deep=True))

    return edited(packet, edit, packet) if extension else packet


def split(packet: bytes, room: int) -> tuple[bytes, bytes, bytes]:
    """The inverse of `joined`: a packet that fits, an extension with the largest properties, and its digest."""
    if len(packet) <= room:
        return packet, b"", b""
    main, more = parse(packet), parse(packet)
    if main is None or not descriptions(main):
        raise ValueError("its XMP is damaged, and too long for a JPEG")
    for node in [x for x in main.documentElement.childNodes + main.childNodes if x.nodeType == x.TEXT_NODE]:
        remove(node)  # padding
    pairs = zip(
        *([x for d in descriptions(y) for x in members(d) if x.namespaceURI != RDF] for y in (main, more)), strict=True
    )
    excess = len(serialise(main)) + 200 - room
    for ours, theirs in sorted(pairs, key=lambda pair: -length(pair[0])):
        excess, moved = excess - length(ours), excess > 0
        remove(ours if moved else theirs)
    extension = more.documentElement.toxml().encode()
    digest = hashlib.md5(extension, usedforsecurity=False).hexdigest().upper()
    descriptions(main)[0].setAttribute("xmlns:xmpNote", NOTE)
    descriptions(main)[0].setAttribute("xmpNote:HasExtendedXMP", digest)
    return serialise(main), extension, digest.encode()


def length(node: Node) -> int:
    return len(node.value if node.nodeType == node.ATTRIBUTE_NODE else node.toxml())
