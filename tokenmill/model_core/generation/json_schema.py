"""Narrowing a JSON schema to what its author meant: it allows unlisted properties, and a small model invents them."""

from collections.abc import Iterator
from typing import Any

import orjson

Schema = dict[str, Any]

_ABOUT_OTHER_PROPERTIES = {"additionalProperties", "patternProperties", "unevaluatedProperties", "minProperties"}


def without_unlisted_properties(schema: Schema) -> Schema:
    """A copy in which each object that lists its properties takes no others. What meets it also meets the original."""
    schema = orjson.loads(orjson.dumps(schema))
    parts = list(_parts(schema))
    # Where two schemas describe one object, closing either would forbid the other's properties.
    if any(map(_combines, parts)):
        parts = [] if _combines(schema) else [schema]
    for part in parts:
        listed, required = part.get("properties"), part.get("required", [])
        if not (listed and isinstance(listed, dict) and isinstance(required, list)):
            continue
        if listed.keys() >= set(map(str, required)) and not part.keys() & _ABOUT_OTHER_PROPERTIES:
            part["additionalProperties"] = False
    return schema


def _parts(schema: object) -> Iterator[Schema]:
    if isinstance(schema, list):
        for each in schema:
            yield from _parts(each)
    elif isinstance(schema, dict):
        yield schema
        for keyword, value in schema.items():
            if keyword in ("properties", "patternProperties", "$defs", "definitions") and isinstance(value, dict):
                yield from _parts(list(value.values()))
            elif keyword in ("items", "prefixItems", "anyOf", "additionalProperties"):
                yield from _parts(value)


def _combines(schema: Schema) -> bool:
    descriptions = len(schema.keys() & {"$ref", "anyOf", "const", "enum"})
    descriptions += bool(schema.keys() & {"properties", "required", "items"})
    return descriptions > 1 or "allOf" in schema or "oneOf" in schema
