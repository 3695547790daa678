"""Launch settings as data, for each kernel, GPU family, dtype and width. `pixie-fast tune` finds a GPU's own.

A kernel's settings are those of every rule whose words all describe the launch, a later rule over an earlier one. The
words are a family (`hopper`, `ampere` for any other NVIDIA GPU, `cdna`, `rdna`), its vendor (`nvidia`, `amd`), and
`16` or `32` bits. A tuple has a value for each of `WIDTHS`; its last also holds for wider maps. Each of `THIRDS`
takes the value of the next width up, and has a word of its own, such as `c96`.

Upper-case names are the kernel's constexprs. `programs` is how many should share the map, and the rest are Triton's.
A `maxnreg` of 0 sets no limit.
"""

import bisect
import functools
from typing import NamedTuple

Settings = dict[str, int]
Rules = dict[str, dict[str, int | tuple[int, ...]]]

WIDTHS = (16, 32, 64, 128, 256, 512)
THIRDS = (48, 96)
VENDORS = {"hopper": "nvidia", "ampere": "nvidia", "cdna": "amd", "rdna": "amd", "interpreter": "nvidia"}

COMMON: Rules = {
    "": {"num_warps": 4, "num_stages": 2},
    "nvidia": {"maxnreg": 255},  # without a stated limit, ptxas spills a few registers to reach a round number
    "cdna": {"matrix_instr_nonkdim": 16},
}
SUM = {"programs": 512}
PLANAR: Rules = {"": {"LANES": 8, "PACKED": 0}, "nvidia 16": {"PACKED": 1}, "amd": {"LANES": 16}}
ROLLING: Rules = {"": {"CELL_W": 8, "STAGES": 2, "HOIST": 1, "programs": 792}, "amd": {"CELL_W": 4}}
PLANAR_BACKWARD: Rules = {  # without Hopper's dots, each warp has its own rows only if a dot takes two positions
    "": {"STAGES": 2, "RUN": 2, "programs": 528, "apart": (0, 0, 0, 1), "HOIST": 1},
    "hopper": {"STAGES": (3, 3, 3, 2), "RUN": 8},
    "ampere": {"HOIST": (1, 1, 0)},
}
HEAD: Rules = {  # by the width of a head
    "": {"BLOCK_P": (64, 64, 64, 32), "num_warps": (4, 4, 8), **SUM},
    "cdna": {"num_warps": 4},  # its warps are twice as wide; four may use every register
}
GATE: Rules = {
    "16": {"BLOCK_P": (64, 64, 64, 64, 32, 16), "BLOCK_H": (32, 32, 32, 32, 32, 16)},
    "32": {"BLOCK_P": (64, 64, 64, 32, 16), "BLOCK_H": (32, 32, 32, 32, 16)},
    "hopper 16": {"BLOCK_P": (64, 128, 64, 64, 32, 16)},
}
ROW: Rules = {  # of the kernels that hold a row of a strip through the FFN
    "16": {"TOKENS": (8, 8, 8, 2), "num_warps": (8, 8, 8, 4), "BLOCK_H": (32, 32, 32, 64)},
    "32": {"TOKENS": (8, 8, 2), "num_warps": (8, 8, 4), "BLOCK_H": (32, 32, 32, 16)},
    "hopper 16": {"TOKENS": 8, "num_warps": 8, "BLOCK_H": (32, 32, 32, 16)},
    "cdna": {"num_warps": 4},
}
SWEEP: Rules = {"": {"PACKED": 0, "programs": 528}, "nvidia": {"PACKED": 1}}
SLICE: Rules = {  # the largest slice of SCC's weights that a program keeps
    "": {"slice_bytes": 32768},
    "amd": {"slice_bytes": (32768, 32768, 0)},
}
SLICE_BACK: Rules = SLICE | {  # it keeps the gradient too
    "ampere": {"slice_bytes": 16384},
    "32": {"slice_bytes": 0},
    "hopper 32": {"slice_bytes": (32768, 32768, 0)},
}
FIELD: Rules = {"16": {"BLOCK_C": (16, 32, 64)}, "32": {"BLOCK_C": (16, 32)}, "": {"num_stages": 3}}
SWEEP_BACK: Rules = {
    "": {"programs": 264, "num_warps": (8, 8, 4)},
    "hopper 16": {"num_warps": (8, 8, 8, 4)},
    "cdna": {"num_warps": 4},
    "32": {"num_stages": 1},
}

# A kernel's lists of rules apply in turn, after `COMMON`.
RULES: dict[str, list[Rules]] = {
    "add_partials": [{"": {"BLOCK_PARTS": 64, "BLOCK": 64}}],
    "add_long_partials": [{"": {"BLOCK_PARTS": 4, "BLOCK": 1024}}],
    "pointwise": [{"": {"BLOCK_P": (128, 64, 32, 16, 8, 4)}}],
    "bias_gelu": [{"": {"BLOCK_P": (256, 128, 64, 32), "BLOCK_C": (16, 32, 64, 128), "num_warps": 8, **SUM}}],
    "down_bwd": [
        {
            "": {"BLOCK_P": 128, "BLOCK_C": 64, "BLOCK_O": 32, "num_warps": 8, "num_stages": 3},
            "nvidia 16": {"maxnreg": 0},
            "hopper 16": {"BLOCK_C": (64, 64, 128), "BLOCK_O": (32, 32, 64)},
            "amd": {"BLOCK_P": 64, "num_stages": 2},
        }
    ],
    "gelu_conv_bwd": [{"": {"BLOCK_P": 32, "BLOCK_C": (16, 32, 64), "programs": 792}, "nvidia": {"maxnreg": 0}}],
    "lpips_distance": [{"": {"BLOCK_P": (128, 64, 32, 16, 8, 4), "programs": 2112}}],
    "lpips_bias_relu": [{"": {"BLOCK_P": (256, 128, 64, 32, 16, 8)}}],
    "lpips_pool": [{"": {"BLOCK_P": (64, 32, 16, 8, 4, 2)}}],
    "rotary": [{"": {"BLOCK_T": 32}}],
    "field_knots": [{"": {"BLOCK_T": 32, "BLOCK_C": (16, 32)}}],
    "field_tokens_bwd": [{"": {"BLOCK_T": 16, "BLOCK_C": (16, 32), "STAGES": 1, "num_warps": 2}}],
    "field_fwd": [FIELD],
    "field_terms_bwd": [FIELD],
    "scc": [{"": {"BLOCK_T": 64, "num_stages": 3, **SUM}, "16": {"BLOCK_R": 128}, "32": {"BLOCK_R": 64}}],
    "dppb_compress": [
        SWEEP,
        SLICE,
        {
            "16": {"TOKENS": (8, 8, 8, 4), "num_warps": 8},
            "32": {"TOKENS": (8, 8, 2), "num_warps": (8, 8, 4)},
            "nvidia 16": {"maxnreg": (128, 128, 0)},
            "hopper 16": {"TOKENS": 8, "slice_bytes": 65536, "maxnreg": (128, 128, 128, 0)},
            "cdna": {"num_warps": 4},
        },
    ],
    "dppb_ffn": [
        SWEEP,
        SLICE,
        ROW,
        {
            "": {"RESIDENT": 0, "PARK": (0, 0, 1)},
            "hopper 16": {
                "RESIDENT": (1, 1, 1, 0),
                "BLOCK_H": 64,
                "num_stages": (2, 2, 2, 1),
                "PARK": (0, 0, 0, 1),
                "maxnreg": (128, 128, 255, 0),
            },
        },
    ],
    "dppb_bwd": [
        {"": {"TOKENS": (8, 8, 2)}, "ampere 16": {"TOKENS": (8, 8, 4, 2)}, "hopper 16": {"TOKENS": (8, 8, 8, 4)}}
    ],  # for all three sweeps
    "dppb_ffn_bwd": [
        SWEEP,
        SWEEP_BACK,
        {
            "": {"RESIDENT": 0, "sums": (1, 1, 0), "PARK": (0, 0, 1), "TWICE": (0, 0, 0, 1), "BLOCK_H": 32},
            "ampere 16": {"BLOCK_H": (32, 32, 16, 32)},
            "hopper 16": {"RESIDENT": (1, 1, 1, 0), "BLOCK_H": (64, 128, 64, 32), "num_stages": (2, 2, 2, 1)},
        },
    ],
    "dppb_expand_bwd": [
        SWEEP,
        SLICE_BACK,
        SWEEP_BACK,
        {
            "": {"BLOCK_C": 32},
            "ampere 16": {"num_warps": 8, "BLOCK_C": (32, 32, 32, 128)},
            "hopper 16": {"BLOCK_C": (32, 32, 64, 32)},
        },
    ],
    "dppb_compress_bwd": [SWEEP, SLICE_BACK, SWEEP_BACK, {"nvidia 16": {"num_warps": 8, "num_stages": (2, 2, 1)}}],
    "ffn_weight_bwd": [
        {
            "": {"BLOCK_P": (64, 64, 32, 16), "num_stages": 3, "PACKED": 0, **SUM},
            "16": {"BLOCK_H": 64},
            "32": {"BLOCK_H": 32, "BLOCK_P": (32, 32, 32, 16)},
            "nvidia 16": {"BLOCK_H": (64, 64, 64, 128), "num_warps": (4, 4, 4, 8), "PACKED": 1},
            "ampere 16": {"num_stages": (3, 3, 3, 1)},
            "hopper 16": {"programs": (528, 528, 264, 132)},  # all that fit at once; each writes a whole partial sum
        }
    ],
    "dconv": [  # the route: past these widths, a planar tile does not fit on the chip
        {
            "": {"planar": 0},
            "nvidia 16": {"planar": (1, 1, 1, 1, 0)},
            "ampere 32": {"planar": (1, 1, 0)},
            "hopper 32": {"planar": (1, 1, 1, 0)},
            "hopper 32 c96": {"planar": 1},
            "cdna 16": {"planar": (1, 1, 0)},
        }
    ],
    "dconv_bwd": [
        {
            "": {"planar": 0},
            "ampere 16": {"planar": (1, 1, 0)},
            "ampere 16 c48": {"planar": 1},
            "ampere 16 c96": {"planar": 1},
            "hopper 16": {"planar": (1, 1, 1, 1, 0)},
        }
    ],
    "gdfn_planar": [
        PLANAR,
        {
            "": {"CELL_H": 2, "COLUMNS": 64, "BLOCK_H": 32, "PAIR": 8, "stores_norm": 0, "num_stages": 1},
            "nvidia": {"CELL_H": (4, 4, 2), "maxnreg": 0},  # given a limit, ptxas loads ahead until it spills
            "hopper": {"COLUMNS": (32, 32, 64)},
            "ampere": {"COLUMNS": 32, "BLOCK_H": (32, 32, 32, 64), "num_warps": (4, 4, 4, 8)},
            "32": {"CELL_H": 2},
        },
    ],
    "mdta_planar_gram": [
        PLANAR,
        ROLLING,
        {
            "": {"stores_norm": (0, 0, 0, 1)},
            "hopper": {"CELL_W": (8, 8, 4), "maxnreg": 168},
            "32": {"CELL_W": 4, "maxnreg": 255},
        },
    ],
    "mdta_planar_apply": [
        PLANAR,
        ROLLING,
        {"": {"num_warps": (1, 2, 4, 8)}, "hopper": {"maxnreg": 168}, "ampere": {"CELL_W": (8, 8, 8, 4)}},
        {"32": {"CELL_W": 4, "maxnreg": 255}, "32 c96": {"CELL_W": 8}},
    ],
    "mdta_planar_wide_gram": [
        PLANAR,
        ROLLING,
        {"": {"CELL_W": 4, "stores_norm": (0, 0, 0, 1)}, "c96": {"stores_norm": 0}, "32": {"STAGES": 1}},
        {"ampere": {"stores_norm": (0, 0, 0, 1), "HOIST": (1, 1, 1, 0)}},
    ],
    "gdfn_planar_bwd": [PLANAR, PLANAR_BACKWARD],
    "mdta_planar_bwd": [PLANAR, PLANAR_BACKWARD, {"c128": {"HOIST": 0}}],
    "mdta_mix": [{"": {"BLOCK_C": (128, 128, 32, 16), "num_warps": (4, 4, 4, 8)}}],  # by the width of a head
    "mdta_softmax": [],
    "mdta_gram": [HEAD],
    "mdta_apply": [HEAD, {"16": {"BLOCK_C": 128}, "32": {"BLOCK_C": 64}}],
    "mdta_apply_bwd": [HEAD, {"": {"BLOCK_C": (256, 128, 64, 32)}}],
    "mdta_qkv_bwd": [HEAD, {"": {"BLOCK_C": (256, 128, 64, 32, 16), "num_stages": 1}, "c256": {"BLOCK_P": 16}}],
    "gdfn_fwd": [
        GATE,
        {
            "": {"BLOCK_C": WIDTHS, "num_warps": (4, 4, 4, 4, 8)},
            "16": {"BLOCK_P": 64, "BLOCK_H": (32, 32, 32, 32, 32, 16)},
            "32": {"BLOCK_P": (64, 64, 64, 32), "BLOCK_C": WIDTHS[:5]},
            "hopper 16": {"BLOCK_P": (64, 128, 64), "BLOCK_H": 32},
        },
    ],
    "gdfn_gate_bwd": [GATE, {"": {**SUM}}],
    "layer_norm_bwd": [{"": {"BLOCK_P": (128, 64, 32, 16, 8, 4), "BLOCK_O": 16, "num_warps": 8, "programs": 1056}}],
    "dconv_weights": [{"": {"BLOCK": 1024}}],
    "dconv_pointwise": [
        {
            "16": {"BLOCK_P": (128, 128, 128, 64, 32, 16), "BLOCK_O": (64, 64, 64, 64, 32, 16)},
            "32": {"BLOCK_P": (128, 128, 64, 32, 16), "BLOCK_O": (64, 64, 64, 32, 16)},
            "": {"num_stages": 3},
        }
    ],
    "dconv_depthwise_bwd": [
        {
            "16": {"BLOCK_P": (64, 64, 32, 32, 32, 16), "BLOCK_O": (32, 32, 32, 32, 32, 16)},
            "32": {"BLOCK_P": (64, 64, 32, 32, 16), "BLOCK_O": (32, 32, 32, 32, 16)},
            "": {"num_warps": 8, "num_stages": 1, **SUM},
            "cdna": {"num_warps": 4},
        }
    ],
    "dconv_pointwise_bwd": [
        {  # under 64 pixels, a tile's warps sit side by side and each needs its own columns, so those tiles have 16
            "16": {"BLOCK_P": (128, 128, 64, 16), "BLOCK_O": (32, 32, 32, 32, 32, 16)},
            "32": {"BLOCK_P": (128, 64, 16), "BLOCK_O": (32, 32, 32, 32, 16)},
            "": {"num_warps": (4, 4, 8), "num_stages": 3, **SUM},
            "hopper 16": {"BLOCK_P": (128, 128, 64, 64, 16)},
            "cdna": {"num_warps": 4},
        }
    ],
}

# A lane of RDNA has half the registers that it has on CDNA.
SHORT_ROW: dict[str, int | tuple[int, ...]] = {"TOKENS": 2, "num_warps": (4, 4, 8), "BLOCK_H": 16}
RDNA: dict[str, dict[str, int | tuple[int, ...]]] = {
    "scc": {"BLOCK_T": 32},
    "dppb_compress": {"slice_bytes": 0},
    "dppb_ffn": {**SHORT_ROW, "slice_bytes": 0},
    "dppb_bwd": {"TOKENS": 2},
    "dppb_ffn_bwd": {"num_warps": (4, 4, 8), "BLOCK_H": 16},
    "dppb_expand_bwd": {"num_warps": 4, "slice_bytes": 0},
    "dppb_compress_bwd": {"num_warps": (4, 4, 8), "slice_bytes": 0},
    "ffn_weight_bwd": {"BLOCK_P": (32, 32, 16), "BLOCK_H": (32, 32, 32, 16), "num_warps": 8},
    "dconv_pointwise": {"BLOCK_P": (64, 64, 32, 32, 16), "BLOCK_O": 32},
    "gdfn_gate_bwd": {"BLOCK_P": (64, 64, 32, 32, 32, 16), "num_warps": 8},
    "field_terms_bwd": {"BLOCK_C": (16, 32)},
    "mdta_apply_bwd": {"BLOCK_P": 32, "BLOCK_C": 32, "num_warps": 8},
    "mdta_qkv_bwd": {"BLOCK_P": (32, 32, 32, 32, 16), "BLOCK_C": (32, 32, 32, 32, 16), "num_warps": 8},
}
for name, rules in RULES.items():
    rules.append({"rdna": {"num_stages": 1, **RDNA.get(name, {})}})


def each(**choices: tuple[int, ...]) -> list[Settings]:
    return [{name: value} for name, values in choices.items() for value in values]


def together(names: str, *choices: tuple[int, ...]) -> list[Settings]:
    return [dict(zip(names.split(), values, strict=True)) for values in choices]


LIMITS = each(maxnreg=(0, 128, 168, 255))
USUAL = [*each(num_warps=(4, 8), num_stages=(1, 2, 3)), *LIMITS]
PROGRAMS = each(programs=(132, 264, 396, 528, 792, 1056, 2112))
STRIPS = [*together("TOKENS num_warps", (4, 4), (8, 4), (8, 8)), *each(num_stages=(1, 2, 3)), *LIMITS]
ROLLS = [*each(CELL_W=(4, 8), STAGES=(1, 2, 3)), *LIMITS, *PROGRAMS]
ROLLS_BACK = [*each(STAGES=(1, 2, 3), RUN=(2, 4, 8), apart=(0, 1), HOIST=(0, 1)), *PROGRAMS]
SWEEPS_BACK = [*each(num_stages=(1, 2, 3), programs=(132, 264, 528)), *LIMITS]
SUMS = [*each(BLOCK_P=(32, 64, 128)), *USUAL, *PROGRAMS]

# The changes that the search tries, for the costliest kernels first.
MOVES: dict[str, list[Settings]] = {
    "gdfn_planar": [
        *each(CELL_H=(2, 4), COLUMNS=(32, 64), maxnreg=(0, 128, 168)),
        *together("BLOCK_H num_warps", (32, 4), (64, 8)),
        *each(num_stages=(1, 2), stores_norm=(0, 1)),
    ],
    "dppb_ffn": [
        *together("RESIDENT PARK slice_bytes maxnreg", (1, 0, 32768, 255)),
        *STRIPS,
        *each(BLOCK_H=(32, 64), PARK=(0, 1), slice_bytes=(0, 32768)),
        *PROGRAMS,
    ],
    "mdta_planar_gram": [*ROLLS, *each(stores_norm=(0, 1))],
    "mdta_planar_wide_gram": [*ROLLS, *each(stores_norm=(0, 1))],
    "mdta_planar_apply": ROLLS,
    "dppb_compress": [*STRIPS, *each(slice_bytes=(0, 32768, 65536)), *PROGRAMS],
    "dconv_bwd": each(planar=(0, 1)),
    "gdfn_planar_bwd": ROLLS_BACK,
    "mdta_planar_bwd": ROLLS_BACK,
    "dconv_depthwise_bwd": [*SUMS, *each(BLOCK_O=(16, 32, 64))],
    "dppb_ffn_bwd": [*SWEEPS_BACK, *each(BLOCK_H=(32, 64, 128), RESIDENT=(0, 1), sums=(0, 1))],
    "dppb_compress_bwd": SWEEPS_BACK,
    "dppb_expand_bwd": [*SWEEPS_BACK, *each(BLOCK_C=(32, 64))],
    "field_tokens_bwd": each(BLOCK_T=(8, 16, 32), BLOCK_C=(32, 64), STAGES=(1, 3, 5)),
    "gdfn_gate_bwd": [*SUMS, *each(BLOCK_H=(16, 32))],
    "dconv_pointwise_bwd": [*SUMS, *each(BLOCK_O=(32, 64))],
    "dconv_pointwise": [*each(BLOCK_P=(32, 64, 128), BLOCK_O=(32, 64)), *USUAL],
    "ffn_weight_bwd": SUMS,
    "mdta_qkv_bwd": [*each(BLOCK_P=(32, 64, 128)), *USUAL],
    "gdfn_fwd": [*each(BLOCK_P=(32, 64, 128), BLOCK_H=(16, 32)), *USUAL],
    "mdta_gram": SUMS,
    "mdta_apply": [*each(BLOCK_P=(32, 64, 128)), *USUAL],
}


class Key(NamedTuple):
    """What has one set of settings on a GPU."""

    kernel: str
    dtype: str
    width: int  # one of `WIDTHS` or `THIRDS`

    def __str__(self) -> str:
        return f"{self.kernel} {self.dtype} {self.width}"


@functools.cache
def defaults(key: Key, family: str) -> Settings:
    words, column = {family, VENDORS[family], key.dtype[-2:], f"c{key.width}"}, bisect.bisect_left(WIDTHS, key.width)
    return {
        name: value[min(column, len(value) - 1)] if isinstance(value, tuple) else value
        for rules in (COMMON, *RULES[key.kernel])
        for selector, values in rules.items()
        if words.issuperset(selector.split())
        for name, value in values.items()
    }
