"""Looks up the types that a JSON schema allows at each position in a value."""

from collections.abc import Sequence
from typing import Any

_MOST_ALTERNATIVES = 256  # in one place; with more, its type counts as unknown
_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


class SchemaType:
    """The schema of one value. `types` is empty if the schema gives no type, or cannot be understood."""

    def __init__(self, schemas: Sequence[Any] = (), root: Any = None) -> None:
        self._root = root
        self.alternatives = _alternatives(schemas, root)
        each = [_types(schema) for schema in self.alternatives]
        self.types: frozenset[str] = frozenset().union(*each) if all(each) else frozenset()
        self._members: dict[str | int, SchemaType] = {}

    @classmethod
    def of(cls, schema: Any) -> "SchemaType":
        return cls([schema], schema)

    @property
    def keys(self) -> set[str]:
        """The properties that an object is said to have."""
        listed = (schema.get("properties") for schema in self.alternatives)
        return {key for properties in listed if isinstance(properties, dict) for key in properties}

    def allows(self, type_name: str) -> bool:
        return not self.types or type_name in self.types or (type_name == "integer" and "number" in self.types)

    def member(self, key: str | int) -> "SchemaType":
        """The schema type of an object's property, or of an array's item."""
        if key not in self._members:
            found = (_member(schema, key) for schema in self.alternatives)
            self._members[key] = SchemaType([schema for schema in found if schema is not None], self._root)
        return self._members[key]


def _alternatives(schemas: Sequence[Any], root: Any) -> list[dict[str, Any]]:
    """Follow references and flatten unions. allOf is treated as a union, which errs on the side of allowing."""
    pending, plain = list(schemas), []
    for count, schema in enumerate(pending):
        if count == _MOST_ALTERNATIVES or not isinstance(schema, dict):
            return []
        inner = [_referent(schema["$ref"], root)] if "$ref" in schema else []
        for keyword in ("anyOf", "oneOf", "allOf"):
            inner += schema[keyword][:_MOST_ALTERNATIVES] if isinstance(schema.get(keyword), list) else []
        pending += inner
        if not inner or _types(schema):
            plain.append(schema)
    return plain


def _referent(reference: Any, root: Any) -> Any:
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    for step in reference.split("/")[1:]:
        root = root.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(root, dict) else None
    return root


def _types(schema: dict[str, Any]) -> set[str]:
    declared = schema.get("type")
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if declared is not None:
        names = {str(name).lower() for name in (declared if isinstance(declared, list) else [declared])}
    elif isinstance(values, list):
        names = {_TYPE_NAMES.get(type(value), "null") for value in values}
    else:
        names = {"object"} if "properties" in schema else set()
    return names | {"null"} if names and schema.get("nullable") is True else names


def _member(schema: dict[str, Any], key: str | int) -> Any:
    if isinstance(key, int):
        listed, others = schema.get("prefixItems"), schema.get("items")
        found = listed[key] if isinstance(listed, list) and key < len(listed) else others
    else:
        named, others = schema.get("properties"), schema.get("additionalProperties")
        found = named.get(key, others) if isinstance(named, dict) else others
    return found if isinstance(found, dict) else None
