"""Estimates the work of a launch on an H100 from its compiled code, and the least time that this work can take.

Loop counts come from evaluating the scalar arithmetic of Triton's IR for the launch's middle program. They then weight
the loads and stores of that IR, and the SASS, whose loops name their source lines. Masks are ignored and every branch
counts as taken.
"""

import math
import operator
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from torch.utils._pytree import tree_leaves

from .compiler import build, examine
from .traffic import Launch

# H100 SXM, a second: 132 multiprocessors at 1.755 GHz.
CYCLES = 132 * 1.755e9
RATES = {
    "memory": 3.35e12,  # bytes
    "L1": 128 * CYCLES,  # bytes
    "issue": 4 * CYCLES,  # warp instructions
    "special": CYCLES / 2,  # warp instructions of the special-function units
    "tensor": 2048 * CYCLES,  # 16-bit multiply-adds
}
ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "addi": operator.add,
    "subi": operator.sub,
    "muli": operator.mul,
    "divsi": operator.floordiv,
    "remsi": operator.mod,
    "minsi": min,
    "maxsi": max,
}
Line = tuple[str, str]


@dataclass
class Cost:
    """Totals over all programs of a launch."""

    bytes: int
    requested_bytes: int
    instructions: Counter[str]  # warp instructions, by opcode
    multiply_adds: int  # on the tensor cores, padding and duplication included

    def bound(self) -> tuple[float, str]:
        """The least seconds, and the unit that sets them."""
        work = (self.bytes, self.requested_bytes, self.instructions.total(), self.instructions["MUFU"])
        return max((n / rate, unit) for n, (unit, rate) in zip((*work, self.multiply_adds), RATES.items(), strict=True))


def library_bound(launch: Launch) -> float:
    """The least seconds of a torch operator."""
    return max(launch.bytes / RATES["memory"], launch.multiply_adds / RATES["tensor"])


def estimate(launch: Launch) -> Cost:
    trips, requested = run_scalars(build(launch, "sm_90").asm["ttir"], launch)
    binary, programs = examine(launch, "sm_90"), math.prod(launch.grid)
    instructions: Counter[str] = Counter()
    multiply_adds = 0
    for opcode, count in executed(binary.assembly, trips):
        count *= programs * binary.warps
        instructions[opcode.split(".")[0]] += count
        if shape := re.match(r"HGMMA\.(\d+)x(\d+)x(\d+)|HMMA\.(16)(8)(\d+)", opcode):
            size = math.prod(int(side) for side in shape.groups() if side)
            multiply_adds += count * size // (4 if shape[1] else 1)  # four warps share one HGMMA
    return Cost(launch.bytes, requested * programs, instructions, multiply_adds)


def run_scalars(ir: str, launch: Launch) -> tuple[dict[Line, int], int]:
    """The trips of each source loop, and the bytes that one program loads and stores."""
    locations = dict(re.findall(r"^(#loc\d*) = loc\((.*)\)$", ir, re.MULTILINE))
    numbers = [x for x in tree_leaves(launch.args) if type(x) is int]
    values = dict(zip(re.findall(r"(%[\w.]+): i(?:32|64)\b", ir[ir.index("tt.func") :]), numbers, strict=False))
    grid = dict(zip("xyz", (*launch.grid, 1, 1), strict=False))
    trips: dict[Line, int] = {}
    regions: list[int | None] = []  # the trips of each open region that is a loop
    requested = 0
    for text in ir.splitlines():
        if text.lstrip().startswith("}") and regions and (count := regions.pop()) is not None:
            location = re.findall(r"#loc\d*", text)[-1]
            while inner := re.search(r"#loc\d*", locations[location]):
                location = inner[0]
            trips[re.findall(r'"(.*)":(\d+)', locations[location])[0]] = count
        if loop := re.search(r"scf\.for (%\w+) = (%[\w-]+) to (%[\w-]+) step (%\w+)", text):
            indices = range(*(values[name] for name in loop.groups()[1:]))
            values[loop[1]] = indices.start
            regions.append(len(indices))
        elif text.endswith("{"):
            regions.append(None)
        elif access := re.search(r"tt\.(?:load|store) .* : (?:tensor<)?([\dx]*)!tt\.ptr<\D+(\d+)>", text):
            elements = math.prod(map(int, re.findall(r"\d+", access[1])))
            requested += elements * int(access[2]) // 8 * math.prod(n for n in regions if n is not None)
        elif scalar := re.match(r"\s*(%[\w-]+) = \w+\.(\w+) (.*) : i(?:32|64) ", text):
            name, operation, operands = scalar[1], scalar[2], scalar[3].split(", ")
            if operation == "constant":
                values[name] = int(operands[0])
            elif operation in ("get_program_id", "get_num_programs"):
                values[name] = grid[operands[0]] // (2 if operation == "get_program_id" else 1)
            elif operation in ARITHMETIC and all(operand in values for operand in operands):
                values[name] = ARITHMETIC[operation](values[operands[0]], values[operands[1]])
    return trips, requested


def executed(sass: str, trips: dict[Line, int]) -> list[tuple[str, int]]:
    """Each instruction's opcode, and how often a warp runs it."""
    opcodes: list[str] = []
    counts: list[int] = []
    owners: list[set[Line]] = []  # the source loops that an instruction's line belongs to, until a SASS loop claims it
    labels: dict[str, int] = {}
    lines: set[Line] = set()
    for text in sass.splitlines():
        if label := re.match(r"(\.L_x_\d+):", text):
            labels[label[1]] = len(opcodes)
        elif source := re.match(r'\s*//## File "(.*?)", line (\d+)', text):
            lines |= {(source[1], source[2])} & trips.keys()
        elif (instruction := re.match(r"\s*/\*\w+\*/\s+(?:@\S+\s+)?([\w.]+)(.*);", text)) and instruction[1] != "NOP":
            opcodes.append(instruction[1])
            counts.append(1)
            owners.append(lines)
            lines = set()
            target = re.search(r"\.L_x_\d+", instruction[2])
            if instruction[1].startswith("BRA") and target and target[0] in labels:
                body = range(labels[target[0]], len(opcodes))
                loop = next((line for i in reversed(body) for line in owners[i]), None)
                for i in body if loop else ():
                    counts[i] *= trips[loop]  # type: ignore[index]
                    owners[i] = owners[i] - {loop}
    return list(zip(opcodes, counts, strict=True))
