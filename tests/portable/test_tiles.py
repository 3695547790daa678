"""Tiles cover a batch exactly once, and hold their halos."""

import re
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pixie_fast.portable import memory, tiles
from pixie_fast.portable.tiles import Cut

sides = st.integers(1, 40)


@settings(max_examples=200)
@given(st.integers(1, 5), sides, sides, st.integers(1, 3000), st.integers(1, 3))
def test_tiles_cover_once_and_hold_their_halos(small_tiles, batch, height, width, pixels, halo):
    small_tiles(4 * pixels)
    seen = torch.zeros(batch, 1, height, width)
    numbered = torch.arange(seen.numel()).view(seen.shape)
    for tile in tiles.cover(seen, least=halo):
        seen[Cut(1).of(tile)] += 1
        assert torch.equal(tile.trim(numbered[Cut(1, halo).of(tile)], halo), numbered[Cut(1).of(tile)])
        assert seen[Cut(1).of(tile)].numel() <= max(4 * pixels, (2 * halo) ** 2)
    assert (seen == 1).all()


def test_bands_are_contiguous():
    x = torch.empty(3, 4, 10, 7, memory_format=torch.channels_last)
    for pixels, count in [(1, 30), (30, 9), (70, 3), (150, 2)]:
        bands = tiles.bands(x, pixels)
        assert len(bands) == count
        assert all(x[Cut(1, 1).of(band)].is_contiguous(memory_format=torch.channels_last) for band in bands)


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs Linux's huge pages")
def test_a_large_map_asks_for_huge_pages():
    x = memory.new_whole_map(torch.empty(0), 1, 32, 600, 600)
    regions = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S)
    (flags,) = [flags for start, stop, flags in regions if int(start, 16) <= x.data_ptr() < int(stop, 16)]
    assert "hg" in flags.split() and x.is_contiguous(memory_format=torch.channels_last)
