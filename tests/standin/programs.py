"""Translates a compiled kernel's Triton IR into a Python function, so that launches on the stand-in really compute.

A value is a scalar or has all of its tile's axes, but an axis along which it is constant may have length one.
"""

import itertools
import re

import numpy as np

from tests.kernels.triton_ir import VALUE, parse, shape_and_element
from tests.standin import arithmetic

_EXACT = {
    "addi": "{0} + {1}", "subi": "{0} - {1}", "muli": "{0} * {1}", "divsi": "quotient({0}, {1})",
    "remsi": "np.fmod({0}, {1})", "andi": "{0} & {1}", "ori": "{0} | {1}", "xori": "{0} ^ {1}", "shli": "{0} << {1}",
    "shrsi": "{0} >> {1}", "maxsi": "np.maximum({0}, {1})", "minsi": "np.minimum({0}, {1})", "absi": "abs({0})",
    "absf": "abs({0})", "negf": "-{0}", "maxnumf": "np.fmax({0}, {1})", "minnumf": "np.fmin({0}, {1})",
    "maximumf": "np.maximum({0}, {1})", "minimumf": "np.minimum({0}, {1})", "floor": "np.floor({0})",
    "select": "np.where({0}, {1}, {2})", "splat": "{0}", "broadcast": "{0}",
}  # fmt: skip
_ROUNDED = {
    "addf": "{0} + {1}", "subf": "{0} - {1}", "mulf": "{0} * {1}", "divf": "{0} / {1}", "precise_divf": "{0} / {1}",
    "fma": "wide({0}) * {1} + {2}", "rsqrt": "wide({0}) ** -0.5", "shrui": "unsigned({0}) >> unsigned({1})",
    "divui": "unsigned({0}) // unsigned({1})", "remui": "unsigned({0}) % unsigned({1})",
    **{name: f"np.{name}(wide({{0}}))" for name in ("exp", "exp2", "log", "sin", "cos", "sqrt")},
    **dict.fromkeys(("extsi", "trunci", "extf", "truncf", "sitofp", "fptosi", "fp_to_fp"), "{0}"),
    **dict.fromkeys(("extui", "uitofp"), "unsigned({0})"),
}  # fmt: skip
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_WITHOUT_EFFECT = ("barrier", "grid_dependency_launch_dependents", "return", "assume")


class Program:
    """`run(memory, grid, *arguments)` runs every program of a launch, one after another."""

    def __init__(self, text, warps):
        function = parse(text)
        self.parameters = [shape_and_element(kind)[1] for kind in re.findall(r"%[\w.]+: (\S+)", function.text)]
        self._warps = warps
        self._names, self._numbers = {}, itertools.count()
        arguments = self._define(function.operands)
        # What all the programs of a launch have in common is computed once.
        self._shared, self._prologue, self._body = set(arguments), [], []
        self._translate(function.regions[0], "  ")
        source = [
            f"def run(memory, grid, {', '.join(arguments)}):",
            *(f" {line}" for line in self._prologue),
            " for program in itertools.product(*map(range, grid)):",
            *self._body,
        ]
        scope = vars(arithmetic) | {"itertools": itertools, "full": np.broadcast_to}
        exec("\n".join(source), scope)
        self.run = scope["run"]

    def _define(self, values):
        self._names |= {value: f"v{next(self._numbers)}" for value in values}
        return self._use(values)

    def _use(self, values):
        return [self._names[value] for value in values]

    def _assign(self, indent, names, values):
        self._body.append(f"{indent}[{', '.join(names)}] = [{', '.join(values)}]")

    def _translate(self, region, indent):
        """Returns what the region yields."""
        self._body.append(f"{indent}pass")
        for operation in region.operations:
            if operation.name in ("scf.yield", "scf.condition", "tt.reduce.return"):
                return self._use(operation.operands)
            name = operation.name.rpartition(".")[2]
            if operation.regions:
                getattr(self, f"_{name}")(operation, indent)
            elif name not in _WITHOUT_EFFECT:
                self._statement(name, operation, indent)
        return []

    def _statement(self, name, operation, indent):
        operands = self._use(operation.operands)
        expression = self._expression(name, operation, operands)
        results = self._define(operation.results)
        line = f"{results[0]} = {expression}" if results else expression
        if self._shared.issuperset(operands) and not re.match(r"memory\.|np.int32\(program", expression):
            self._shared.update(results)
            self._prologue.append(line)
        else:
            self._body.append(indent + line)

    def _expression(self, name, operation, operands):
        text = operation.text
        if "grid_dependency_wait" in name or "griddepcontrol.wait" in text:
            return "memory.wait()"
        if name in _EXACT or "griddepcontrol" in text:
            return _EXACT.get(name, "None").format(*operands)
        if name == "constant" and ":" not in text:
            return f"np.bool_({'true' in text})"
        types = re.sub(r"\{.*\}", "", text).rpartition(" : ")[2]
        shape, source = shape_and_element(types)
        result_shape, element = shape_and_element(re.split(" to | -> ", types)[-1])
        if name in _ROUNDED:
            return f"convert({_ROUNDED[name].format(*operands)}, {element!r})"
        match name:
            case "constant":
                return f"constant({re.search(r'(?:dense<)?([^ >]+)', text)[1]!r}, {element!r})"
            case "get_program_id" | "get_num_programs":
                return f"np.int32({'program' if name == 'get_program_id' else 'grid'}[{'xyz'.index(text.split()[0])}])"
            case "make_range":
                return f"np.arange({operation.number('start')}, {operation.number('end')}, dtype=np.int32)"
            case "cmpi" | "cmpf":
                predicate = text.split(",")[0].strip()
                sign = _COMPARISONS[predicate[-2:]]
                return sign.join(f"unsigned({x})" if name + predicate[0] == "cmpiu" else x for x in operands)
            case "bitcast":
                return f"bitcast({operands[0]}, {source!r}, {element!r})"
            case "addptr":
                return f"{operands[0]} + {operands[1]}.astype(np.int64) * {arithmetic.itemsize(source[1:])}"
            case "expand_dims":
                return f"{operands[0]}[{':,' * operation.number('axis')}None] if {operands[0]}.ndim else {operands[0]}"
            case "trans":
                return f"{operands[0]}.T"
            case "reshape":
                return f"full({operands[0]}, {shape}).reshape({result_shape})"
            case "unsplat":
                return f"{operands[0]}.flat[0]"
            case "load" | "store":
                return f"memory.{name}({shape}, {source[1:]!r}, {', '.join(operands)})"
            case "atomic_rmw" if text.startswith(" add"):
                return f"memory.add({result_shape}, {element!r}, {', '.join(operands)})"
            case "dot":
                right = (shape[1], result_shape[1])
                return f"memory.dot(full({operands[0]}, {shape}), full({operands[1]}, {right}), {operands[2]})"
            case "elementwise_inline_asm":
                kinds = [shape_and_element(each)[1] for each in types.split(" -> ")[0].split(", ")]
                tiles = ", ".join(f"(full({x}, {shape}), {kind!r})" for x, kind in zip(operands, kinds))
                return f"memory.assembly({text.split(chr(34))[1]!r}, [{tiles}], {element!r})"
        raise NotImplementedError(operation.name + text)

    def _if(self, operation, indent):
        results = [f"v{next(self._numbers)}" for _ in operation.results]
        for opening, region in zip((f"if {self._names[operation.operands[0]]}:", "else:"), operation.regions):
            self._body.append(indent + opening)
            self._assign(indent + " ", results, self._translate(region, indent + " "))
        self._names |= zip(operation.results, results)

    def _for(self, operation, indent):
        counter, *values = operation.operands
        bounds, initial = self._use(values[:3]), self._use(values[4::2])
        (counter,), carried = self._define([counter]), self._define(values[3::2])
        self._assign(indent, carried, initial)
        self._body.append(f"{indent}for {counter} in np.arange({', '.join(bounds)}, dtype={bounds[0]}.dtype):")
        self._assign(indent + " ", carried, self._translate(operation.regions[0], indent + " "))
        self._names |= zip(operation.results, carried)

    def _while(self, operation, indent):
        before, after = operation.regions
        values = VALUE.findall(operation.text)
        initial, carried = self._use(values[1::2]), self._define(values[::2])
        self._assign(indent, carried, initial)
        self._body.append(f"{indent}while True:")
        condition, *passed = self._translate(before, indent + " ")
        results = self._define(after.arguments)
        self._assign(indent + " ", results, passed)
        self._body.append(f"{indent} if not {condition}: break")
        self._assign(indent + " ", carried, self._translate(after, indent + " "))
        self._names |= zip(operation.results, results)

    def _tiles(self, operation):
        shape, _ = shape_and_element(operation.text.rpartition(" : ")[2])
        return [f"full({each}, {shape})" for each in self._use(operation.operands)]

    def _reduce(self, operation, indent):
        tiles, (region,) = self._tiles(operation), operation.regions
        self._body.append(f"{indent}def combine({', '.join(self._define(region.arguments))}):")
        self._body.append(f"{indent} return [{', '.join(self._translate(region, indent + ' '))}]")
        reduced = f"*reduce(combine, [{', '.join(tiles)}], {operation.number('axis')}, {self._warps})"
        self._assign(indent, self._define(operation.results), [reduced])

    def _scan(self, operation, indent):
        assert operation.regions[0].operations[0].name in ("arith.addi", "arith.addf")
        (tile,) = self._tiles(operation)
        summed = f"np.cumsum({tile}, {operation.number('axis')}, {tile}.dtype)"
        self._assign(indent, self._define(operation.results), [summed])
