"""The Lark grammar of values that fit a schema, in a notation other than JSON."""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tokenloom_worker.text.formats import schemas
from tokenloom_worker.text.formats.schemas import Resolver, Schema, UnsupportedSchemaError
from tokenloom_worker.text.formats.syntax import Notation
from tokenloom_worker.text.grammar.strings import bounds, string_terminal
from tokenloom_worker.text.json_text import write_json as literal

COMMA = "/, ?/"
FREE_KEY = r"""/[^\s<>"'=:,(){}\[\]][^\n<>"'=:]{0,127}/"""
CONSTANTS = {"boolean": '"true" | "false" | "True" | "False"', "null": '"null" | "None"'}

# Matches any bytes. A complement that ends in REST fails at once. With ANY, llguidance would have
# to search for a text that is not UTF-8, and would run out of steps.
_REST = r"REST: ~/[^\s\S]/"
_MAX_CHARS = 2**22
_INTEGER = "-?(0|[1-9][0-9]*)"
NUMBERS = {"integer": f"/{_INTEGER}/", "number": rf"/{_INTEGER}(\.[0-9]+)?([eE][+-]?[0-9]+)?/"}
NUMBER_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_ESCAPE = r"\\([^uxU]|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|U000[0-9a-fA-F]{5})"
_UNSUPPORTED = (
    *("not", "if", "oneOf", "contains", "prefixItems", "uniqueItems", "unevaluatedItems"),
    *("patternProperties", "propertyNames", "minProperties", "maxProperties", "dependencies"),
    *("dependentRequired", "dependentSchemas", "unevaluatedProperties"),
)

Member = Callable[[str | None, Any], str]  # takes a key, or None for any key, and a schema


class ValueRules:
    """Collects rules. Methods return a Lark expression, which holds no `|` outside brackets.

    Without `strict`, what cannot be enforced is skipped. With it, UnsupportedSchemaError is raised.
    """

    def __init__(
        self, root: Schema, notation: Notation, strict: bool, json_options: dict[str, Any]
    ) -> None:
        self.resolver = Resolver(root)
        self._notation, self._strict, self._json_options = notation, strict, json_options
        self._reads_json = notation.escapes and not notation.bare_keys
        self._names: dict[str, str] = {}  # by what each rule stands for
        self._rules = ["ANY: /(?s:.*)/", _REST]
        self._pending: list[tuple[str, Any]] = []
        self._chars = 0

    def grammar(self, start: str) -> str:
        while self._pending:  # not by recursion, since schemas can refer to themselves
            name, schema = self._pending.pop()
            self._add(f"{name}: {self._value(schema)}")
        return "\n".join([f"start: {start}", *self._rules])

    def rule(self, body: str, name: str = "r", options: str = "") -> str:
        """A capital `name` makes a terminal."""
        if (key := name + options + body) not in self._names:
            self._names[key] = f"{name}{len(self._names)}"
            self._add(f"{self._names[key]}{options}: {body}")
        return self._names[key]

    def value(self, schema: Any) -> str:
        if (key := json.dumps(schema)) not in self._names:
            self._names[key] = f"v{len(self._names)}"
            self._pending.append((self._names[key], schema))
        return self._names[key]

    def as_json(self, schema: Any) -> str:
        text = json.dumps(schema if isinstance(schema, dict) else {})
        whole = json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/root'))
        if '"$ref"' in text:  # the references lead into the whole schema
            root = json.dumps(self.resolver.root).replace('"$ref": "#', '"$ref": "#/$defs/root')
            whole["$defs"] = {"root": json.loads(root)}
        return self.rule(f"%json {json.dumps(whole | {'x-guidance': self._json_options})}")

    def branches(self, schema: Any) -> list[Schema]:
        try:
            branches = self.resolver.branches(schema)
            for flat in [self.resolver.flat(schema), *branches] if self._strict else ():
                for key in _UNSUPPORTED:
                    if flat.get(key, False) not in (False, {"type": "string"}):
                        raise UnsupportedSchemaError(f"this model's syntax cannot hold {key}")
        except UnsupportedSchemaError:
            if self._strict:
                raise
            return [{}]
        return branches

    def raw_string(self, flat: Schema, end: str, unlike: Sequence[str] = ()) -> str:
        """A terminal for a string that has no escapes, and so cannot hold `end`.

        If strict, the string matches none of the terminals in `unlike`. Empty if any string fits.
        """
        texts = [literal(c) for c in schemas.constants_of(flat) if isinstance(c, str)]
        fits = either(texts) if texts else string_terminal(flat, self._strict)
        barred = unlike if self._strict else ()
        if not (fits or barred):
            return ""
        # A complement alone would match bytes that are no UTF-8.
        limits = [fits or "ANY", *(f"~({one})" for one in (*barred, f"ANY {literal(end)} REST"))]
        return self.rule(" & ".join(limits), "T")

    def quoted_raw_string(self, flat: Schema) -> str:
        quote = literal(self._notation.quote)
        fits = self.raw_string(flat, self._notation.quote) or "ANY"
        return self.rule(f"{quote} {fits} {quote}", options="[lazy]")

    def members(self, flat: Schema, member: Member, first: str, separator: str) -> tuple[str, bool]:
        """A rule for one or more of an object's members, and whether the object may be empty.

        The rule is "" if the object can have no members.
        """
        properties = schemas.properties_of(flat)
        required = {key for key in schemas.listed(flat.get("required")) if isinstance(key, str)}
        others = flat.get("additionalProperties", True)
        properties = properties | dict.fromkeys(sorted(required - properties.keys()), others)
        keys = [key for key, schema in properties.items() if schema is not False]
        if not keys:
            one = member(None, others) if others is not False else ""
            return one and f"{first} {one} ({separator} {one})*", True
        # As in JSON, the members come in the order in which the model was shown them.
        rest, starts = "", list[str]()
        for key in reversed(sorted(keys, key=str.lower) if self._notation.sorts_keys else keys):
            one = member(key, properties[key])
            starts = [] if key in required else starts
            starts.append(f"{one} {rest}")
            rest = self.rule(f"({separator} {one}){'' if key in required else '?'} {rest}")
        return f"{first} {either(starts)}", not required

    def _value(self, schema: Any) -> str:
        try:
            return either(self._of_branch(flat) for flat in self.branches(schema))
        except UnsupportedSchemaError:
            if self._reads_json:
                return self.as_json(schema)
            raise

    def _of_branch(self, flat: Schema) -> str:
        types = schemas.types_of(flat)
        constants = [c for c in schemas.constants_of(flat) if schemas.type_of(c) in types]
        if constants:
            return either(map(self._constant, constants))
        return either(self._of_type(kind, flat) for kind in types)

    def _constant(self, value: Any) -> str:
        spellings = [self._notation.write(value), *[repr(value)] * self._reads_json]
        if not self._notation.escapes and isinstance(value, str):
            return self.quoted_raw_string({"const": value})
        return either(map(literal, spellings))

    def _of_type(self, kind: str, flat: Schema) -> str:
        if kind in CONSTANTS:
            return f"({CONSTANTS[kind]})"
        if kind in NUMBERS:
            limits = {key: flat[key] for key in NUMBER_BOUNDS if key in flat}
            return self.as_json(limits | {"type": kind}) if limits else NUMBERS[kind]
        if kind == "string":
            return self._string(flat)
        if kind == "object":
            some, may_be_empty = self.members(flat, self._member, "", COMMA)
            return f'"{{" {some and f"({some})" + "?" * may_be_empty} "}}"'
        fewest, most = bounds(flat, "minItems", "maxItems")
        if most == 0:
            return '"[" "]"'
        item = self.value({} if "prefixItems" in flat else flat.get("items", {}))
        more = f"{{{max(0, fewest - 1)},{'' if most is None else most - 1}}}"
        further = "" if most == 1 else f"({COMMA} {item}){more}"
        return f'"[" ({item} {further}){"" if fewest else "?"} "]"'

    def _string(self, flat: Schema) -> str:
        if not self._notation.escapes:
            return self.quoted_raw_string(flat)
        if not flat.keys() & {"pattern", "format", "minLength", "maxLength"}:
            return either(rf"/{q}([^\\{q}]|{_ESCAPE})*{q}/" for q in "\"'")
        single = rf"""/[^\\']*/ & {string_terminal(flat, self._strict) or "ANY"}"""
        single = self.rule(f""""'" {self.rule(single, "T")} "'" """, "T")
        return either([single, self.as_json(flat | {"type": "string"})])

    def _member(self, key: str | None, schema: Any) -> str:
        if self._notation.bare_keys:
            name = FREE_KEY if key is None else literal(bare_key(key))
            return f"{self.rule(f'{name} /: ?/', 'T')} {self.value(schema)}"
        name = self._string({}) if key is None else self._constant(key)
        return f"{name} /: ?/ {self.value(schema)}"

    def _add(self, rule: str) -> None:
        self._chars += len(rule)
        if self._chars > _MAX_CHARS:
            raise UnsupportedSchemaError("it is too large")
        self._rules.append(rule)


def either(choices: Iterable[str]) -> str:
    if not (distinct := list(dict.fromkeys(choices))):
        raise UnsupportedSchemaError("a part of it allows no value")
    return f"({' | '.join(distinct)})"


def bare_key(key: str) -> str:
    if not key or key != key.strip() or key[0] in "\"'<)]}" or {":", "="} & set(key):
        raise UnsupportedSchemaError(f"this model's syntax cannot hold the key {key[:40]!r}")
    return key
