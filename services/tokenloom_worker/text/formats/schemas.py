"""What a tool's schema says about its arguments, behind references and compositions."""

from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")
UNLISTED = ""  # among the types of arguments, stands for any key that the schema does not list
_MAX_DEPTH = 32  # of references that lead only to further references
_MAX_STEPS = 2**17  # references can make a small schema stand for a huge one
_ANNOTATIONS = frozenset(
    "title description default examples deprecated $comment $schema $id $defs definitions".split()  # noqa: SIM905
)


class UnsupportedSchemaError(Exception):
    pass


def type_of(value: Any) -> str:
    kinds = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array"}
    return "null" if value is None else kinds.get(type(value), "object")


class Resolver:
    def __init__(self, root: Schema) -> None:
        self.root = root
        self._steps = 0

    def flat(self, schema: Any, depth: int = 0) -> Schema:
        """The schema with its `$ref` and `allOf` merged into it."""
        self._spend(1)
        if depth > _MAX_DEPTH:
            raise UnsupportedSchemaError("its references are chained too deeply")
        if schema is False:
            raise UnsupportedSchemaError("a part of it allows no value")
        if not isinstance(schema, dict):
            return {}
        self._spend(len(schema))
        flat = {key: value for key, value in schema.items() if key not in _ANNOTATIONS}
        others = [*listed(flat.pop("allOf", None))]
        others += [self._target(flat.pop("$ref"))] if "$ref" in flat else []
        for other in others:
            for key, value in self.flat(other, depth + 1).items():
                flat[key] = self._both(key, flat[key], value) if key in flat else value
        return flat

    def branches(self, schema: Any, depth: int = 0) -> list[Schema]:
        """Flat schemas without `anyOf` or `oneOf`. A value fits `schema` if it fits any of them."""
        flat = self.flat(schema, depth)
        for key in ("anyOf", "oneOf"):
            if choices := listed(flat.pop(key, None)):
                merged = ({"allOf": [flat, c]} for c in choices if c not in (False, {"not": {}}))
                return [branch for one in merged for branch in self.branches(one, depth + 1)]
        return [flat]

    def argument_types(self) -> dict[str, frozenset[str]]:
        """The types that each listed argument may have, as far as they can be told."""
        found: dict[str, frozenset[str]] = {}
        try:
            objects = [properties_of(branch) for branch in self.branches(self.root)]
        except UnsupportedSchemaError:
            objects = [properties_of(self.root)]
        for key, schema in (item for properties in objects for item in properties.items()):
            try:
                types = [kind for branch in self.branches(schema) for kind in types_of(branch)]
            except UnsupportedSchemaError:
                types = []
            found[key] = found.get(key, frozenset()).union(types or TYPES)
        others = self.root.get("additionalProperties")
        if isinstance(others, dict) and others.get("type") == "string":
            found[UNLISTED] = frozenset(["string"])
        return found

    def _target(self, reference: Any) -> Any:
        target: Any = self.root
        if not isinstance(reference, str) or reference.partition("/")[0] != "#":
            raise UnsupportedSchemaError("it refers to another document")
        for step in reference.split("/")[1:]:
            key = unquote(step).replace("~1", "/").replace("~0", "~")
            try:
                target = target[int(key) if isinstance(target, list) else key]
            except (LookupError, TypeError, ValueError):
                raise UnsupportedSchemaError("it refers to a part that it lacks") from None
        return target

    def _both(self, key: str, one: Any, other: Any) -> Any:
        self._spend(sum(len(part) for part in (one, other) if isinstance(part, dict | list)))
        if one == other:
            return one
        if key == "required":
            return [*listed(one), *listed(other)]
        if key == "properties" and isinstance(one, dict) and isinstance(other, dict):
            shared = {name: {"allOf": [one[name], other[name]]} for name in one if name in other}
            return one | other | shared
        raise UnsupportedSchemaError(f"it combines two values of {key[:40]}")

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise UnsupportedSchemaError("it is too large")


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def properties_of(flat: Schema) -> Schema:
    return properties if isinstance(properties := flat.get("properties"), dict) else {}


def constants_of(flat: Schema) -> list[Any]:
    return [flat["const"]] if "const" in flat else listed(flat.get("enum"))


def types_of(flat: Schema) -> list[str]:
    """The types that a schema from `Resolver.branches` allows."""
    named = listed(flat.get("type")) or [flat.get("type")]
    types = [kind for kind in TYPES if kind in named] or list(TYPES)
    types += ["integer"] if "number" in types and "integer" not in types else []
    if constants := constants_of(flat):
        return [kind for kind in types if kind in set(map(type_of, constants))]
    return types
