"""Count what a program that XLA has compiled for a GPU would do, from its text. Nothing runs."""

import collections
import math
import re
from typing import NamedTuple

LAUNCHES = {"async-start", "copy", "custom-call", "fusion", "fusion-start", "sort"}
_HEADING = re.compile(r"(ENTRY )?%(\S+) .*\{")
_STEP = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z-]+)\((.*?)\)(.*)")
_ARRAY = re.compile(r"(pred|[a-z]+(\d+))\[([\d,]*)\]")


class Step(NamedTuple):
    """One instruction. Each of its results is a shape and the bytes in an entry."""

    results: list[tuple[list[int], int]]
    operation: str
    operands: list[str]
    details: str

    @property
    def shape(self):
        return self.results[0][0]

    @property
    def size(self):
        return sum(math.prod(shape) * width for shape, width in self.results)

    def named(self, attribute):
        """Return the computations that an attribute names."""
        found = re.search(rf"\b{attribute}=(\{{.*?\}}|\S+)", self.details)
        return re.findall(r"%([\w.-]+)", found[1]) if found else []


def parse(text):
    """Return the steps of each computation by name. The whole program's name is ENTRY."""
    computations = {}
    for line in text.splitlines():
        if heading := _HEADING.fullmatch(line):
            steps = computations["ENTRY" if heading[1] else heading[2]] = {}
        elif step := _STEP.fullmatch(line):
            results = [
                ([int(n) for n in lengths.split(",") if n], int(bits or 8) // 8)
                for _, bits, lengths in _ARRAY.findall(step[2])
            ]
            steps[step[1]] = Step(results, step[3], re.findall(r"%([\w.-]+)", step[4]), step[5])
    return computations


def count(text, rare=False, case=0):
    """Return the `launches`, `waits` for the host, bytes `written` and `flops` of one call.

    A call of a library is one launch. The flops are those of matrix products and factorisations.
    A loop whose length depends on the data is one wait, and is taken to run no step.

    Args:
        text: The compiled program.
        rare: Follow the true side of each two-way branch, and not the false one.
        case: Which of more than two branches to follow.
    """
    computations, totals = parse(text), collections.Counter()

    def follow(name, times):
        for step in computations[name].values():
            if step.operation == "while":
                if trips := re.search(r'"known_trip_count":\{"n":"(\d+)"', step.details):
                    follow(*step.named("body"), times * int(trips[1]))
                totals["waits"] += times * (not trips)
            elif step.operation == "conditional":
                sides = step.named("false_computation") + step.named("true_computation")
                sides = sides or step.named("branch_computations")
                follow(sides[case if len(sides) > 2 else rare], times)
                totals["waits"] += times
            elif step.operation == "call":
                follow(*step.named("to_apply"), times)
            elif step.operation in LAUNCHES:
                work = list(_work(computations, name, step))
                totals["launches"] += times
                totals["flops"] += times * sum(_flops(*each) for each in work)
                totals["written"] += times * _written(step, work)

    follow("ENTRY", 1)
    return totals


def _work(computations, name, step):
    """Yield a launch and every step that is fused into it, each with its operands."""
    yield step, [computations[name][operand] for operand in step.operands]
    for called in step.named("calls"):
        for inner in computations[called].values():
            yield from _work(computations, called, inner)


def _written(launch, work):
    """An update in place writes only its piece."""
    pieces = [operands[1].size for step, operands in work if "update-slice" in step.operation]
    return sum(pieces) if pieces else launch.size


def _flops(step, operands):
    if axes := re.search(r'lhs_contracting_dim\w*"?[=:][\[{](.*?)[\]}]', step.details):
        inner = (operands[0].shape[int(axis)] for axis in re.findall(r"\d+", axes[1]))
        return 2 * math.prod(step.shape) * math.prod(inner)
    for routine, share in {"triangularSolve": 1, "potrf": 1 / 3}.items():
        if re.search(rf'custom_call_target="[^"]*{routine}', step.details):
            return share * math.prod(step.shape) * operands[0].shape[-1]
    return 0
