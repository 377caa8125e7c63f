"""The Lark grammar of a call's arguments, in a syntax that does not write them as JSON."""

from collections.abc import Mapping
from typing import Any

from tokenloom_worker.text.formats import schemas
from tokenloom_worker.text.formats.schemas import TYPES, Schema, UnsupportedSchemaError
from tokenloom_worker.text.formats.syntax import JSON, Quoted, Tagged
from tokenloom_worker.text.grammar.values import (
    COMMA,
    CONSTANTS,
    FREE_KEY,
    NUMBER_BOUNDS,
    NUMBERS,
    ValueRules,
    bare_key,
    either,
)
from tokenloom_worker.text.json_text import write_json as literal

_SCALARS = NUMBERS | {kind: f"({words})" for kind, words in CONSTANTS.items()}
_STARTS = dict.fromkeys(NUMBERS, r"/\s*-?[0-9]/ REST")
_STARTS |= {"array": r"/\s*\[/ REST", "object": r"/\s*\{/ REST"}


def arguments_grammar(
    schema: Schema,
    form: Quoted | Tagged,
    types: Mapping[str, frozenset[str]],
    strict: bool,
    json_options: dict[str, Any],
) -> str:
    """`types` are the types that the decoder will assume. Raises UnsupportedSchemaError."""
    rules = ValueRules(schema, form.notation, strict, json_options)

    def quoted(key: str | None, value: Any) -> str:
        assert isinstance(form, Quoted)
        name = FREE_KEY if key is None else literal(bare_key(key))
        return f"{rules.rule(f'{name} {literal(form.assign)}', 'T')} {rules.value(value)}"

    choices = []
    for flat in rules.branches(schema):
        if isinstance(form, Quoted):
            some, may_be_empty = rules.members(flat, quoted, "", COMMA)
        else:
            member = _TaggedMembers(rules, form, types).member
            some, may_be_empty = rules.members(
                flat, member, literal(form.first), literal(form.separator)
            )
        choices += [f"{some} {literal(form.end)}"] if some else []
        choices += [literal(form.empty if isinstance(form, Tagged) else form.end)] * may_be_empty
    return rules.grammar(either(choices))


class _TaggedMembers:
    def __init__(
        self, rules: ValueRules, form: Tagged, types: Mapping[str, frozenset[str]]
    ) -> None:
        self._rules, self._form = rules, form
        # The decoder never takes these arguments' values for strings, whatever the schema here
        # says.
        self._never_text = [key for key, kinds in types.items() if "string" not in kinds]

    def member(self, key: str | None, schema: Any) -> str:
        if key is not None:
            if not key or any(assign in key for assign in self._form.assigns.values()):
                problem = f"this model's syntax cannot hold the key {key[:40]!r}"
                raise UnsupportedSchemaError(problem)
            return self._with_value(literal(key), schema)
        if self._form.names_types or not self._never_text:
            return self._with_value(FREE_KEY, schema)
        known = self._rules.rule(either(map(literal, self._never_text)), "T")
        free = self._with_value(self._rules.rule(f"{FREE_KEY} & ~{known}", "T"), schema)
        return either([free, self._with_value(known, {"type": list(TYPES[1:])})])

    def _with_value(self, key: str, schema: Any) -> str:
        rules, form = self._rules, self._form
        branches = rules.branches(schema)
        typed = [flat | {"type": kind} for flat in branches for kind in schemas.types_of(flat)]
        rivals = [] if form.names_types or {} in branches else typed
        rivals = [flat for flat in rivals if flat["type"] != "string"]
        values: dict[str, list[str]] = {}  # by the text between the key and the value
        for flat in typed:
            value = self._string(flat, rivals) if flat["type"] == "string" else self._other(flat)
            values.setdefault(form.assigns[flat["type"]], []).append(value)
        choices = (
            f"{rules.rule(f'{key} {literal(assign)}', 'T')} {either(own)}"
            for assign, own in values.items()
        )
        return rules.rule(either(choices))

    def _string(self, flat: Schema, rivals: list[Schema]) -> str:
        """`rivals` are the value's other types, which the decoder prefers if the text fits one.

        llguidance keeps to the longest lexeme. So this lexeme must either match a rival's values
        too, or fail at their first character.
        """
        rules, form = self._rules, self._form
        stop = form.value_end.lstrip()
        scalars = [_scalar(rival) for rival in rivals]
        unlike = [
            rf"/\s*/ {_SCALARS[rival['type']]} /\s*/" if scalar else _STARTS[rival["type"]]
            for rival, scalar in zip(rivals, scalars, strict=True)
        ]
        if not (fits := rules.raw_string(flat, stop, unlike)):
            return rules.rule(f"ANY {literal(stop)}", options="[lazy]")
        spellings = [fits]
        if form.wrapper[0]:
            opening, closing = map(literal, form.wrapper)
            bare = rules.rule(f"{fits} & ~({opening} REST)", "T")
            spellings = [bare, f"{opening} {rules.raw_string(flat, stop) or fits} {closing}"]
        value = either([*spellings, *filter(None, scalars)])
        return rules.rule(f"{value} {literal(form.value_end)}", options="[lazy]")

    def _other(self, flat: Schema) -> str:
        rules, form = self._rules, self._form
        if flat["type"] in CONSTANTS:  # templates print these as Python does, even beside JSON
            value = _scalar(flat)
        else:
            value = rules.as_json(flat) if form.notation == JSON else rules.value(flat)
        return f"{value} {literal(form.value_end)}"


def _scalar(flat: Schema) -> str:
    """A terminal for the values of a schema with one type, or "" if a terminal cannot do it."""
    kind = flat["type"]
    if kind not in _SCALARS or (kind in NUMBERS and flat.keys() & NUMBER_BOUNDS):
        return ""
    fixed = [c for c in schemas.constants_of(flat) if schemas.type_of(c) == kind]
    words = (literal(spell(c)) for c in fixed for spell in (literal, repr))
    return either(words) if fixed else _SCALARS[kind]
