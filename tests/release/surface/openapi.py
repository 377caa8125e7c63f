"""The routes and fields that /openapi.json declares.

Bounds on sizes are left out: they are limits, which a release may have to tighten.
"""

import json


def describe(gateway):
    spec = gateway.get("/openapi.json").json()
    operations = {
        f"{method.upper()} {path}": operation
        for path, methods in spec["paths"].items()
        for method, operation in methods.items()
    }
    schemas = dict(spec["components"]["schemas"])
    for operation in operations.values():
        for _, _, content in _contents(operation):
            if "properties" in (schema := content.get("schema", {})) and "title" in schema:
                schemas[schema["title"]] = schema  # whole bodies are declared in place
                content["schema"] = {"$ref": schema["title"]}
    sent = _reachable([operation.get("requestBody") for operation in operations.values()], schemas)
    return {
        "routes": {route: _operation(operation) for route, operation in operations.items()},
        "shapes": {name: _shape(schema, name in sent) for name, schema in schemas.items()},
    }


def _contents(operation):
    for part, details in {
        "takes": operation.get("requestBody", {}),
        **operation["responses"],
    }.items():
        for media, content in details.get("content", {}).items():
            yield part, media, content


def _operation(operation):
    return [
        f"{part} {kind}" if media == "application/json" else f"{part} {media}"
        for part, media, content in _contents(operation)
        for kind in _kinds(content.get("schema", {}))
    ]


def _shape(schema, is_sent):
    """A request may not come to require more fields, and a reply may not come to promise fewer."""
    if "properties" not in schema:
        return _kinds(schema)
    required = sorted(schema.get("required", []))
    fields = {name: _kinds(field) + _default(field) for name, field in schema["properties"].items()}
    return ({"(requires)": " ".join(required)} if is_sent else {"(always)": required}) | fields


def _default(schema):
    return [f"default {json.dumps(value)}"] if (value := schema.get("default")) is not None else []


def _kinds(schema):
    """Each alternative by itself, so that more can be added."""
    if "$ref" in schema:
        return [schema["$ref"].rpartition("/")[2]]
    if members := schema.get("anyOf") or schema.get("oneOf"):
        return list(dict.fromkeys(kind for member in members for kind in _kinds(member)))
    if choices := [schema["const"]] if "const" in schema else schema.get("enum"):
        return [f"choice {choice}" for choice in choices]
    if schema.get("type") == "boolean":  # it has every value of a field that was fixed
        return ["boolean", "choice False", "choice True"]
    if "items" in schema:
        return [f"array of {kind}" for kind in _kinds(schema["items"])]
    if isinstance(values := schema.get("additionalProperties"), dict):
        return [f"map of {kind}" for kind in _kinds(values)]
    return [{"null": "nullable"}.get(kind := schema.get("type", "any"), kind)]


def _reachable(value, schemas, found=None):
    found = set() if found is None else found
    if isinstance(value, dict) and (name := value.get("$ref", "").rpartition("/")[2]):
        if name not in found:
            found.add(name)
            _reachable(schemas[name], schemas, found)
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            _reachable(inner, schemas, found)
    return found
