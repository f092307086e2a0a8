"""Validate JSON, and refuse what does not fit."""

from pydantic_core import SchemaValidator, core_schema

validator = SchemaValidator(core_schema.list_schema(core_schema.int_schema()))
assert validator.validate_json('[1, "2"]') == [1, 2]
assert not validator.isinstance_python(["two"])
