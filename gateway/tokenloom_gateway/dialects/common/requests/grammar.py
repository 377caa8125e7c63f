"""TGI's way to ask for a format, which its clients also send to OpenAI's routes."""

from typing import Literal

from pydantic import BaseModel
from pydantic_core import from_json

from tokenloom import ChatOptions
from tokenloom.internal.rpc.failures import invalid
from tokenloom_gateway.dialects.common.requests.fields import Json, present

# A worker's limit is a quarter of this. The rest is room for white space, which parsing removes.
_MAX_SCHEMA_CHARS = 512 * 1024


class Grammar(BaseModel):
    type: Literal["json", "json_object", "json_schema", "regex"]
    value: Json | str

    def options(self) -> ChatOptions:
        if self.type == "regex":
            if not isinstance(self.value, str):
                raise invalid("grammar", "of type regex must have a string as its value")
            return present(regex=self.value)
        if isinstance(self.value, str) and len(self.value) > _MAX_SCHEMA_CHARS:
            problem = f"may have {_MAX_SCHEMA_CHARS} characters, not {len(self.value)}"
            raise invalid("grammar", problem)
        try:
            schema = from_json(self.value) if isinstance(self.value, str) else self.value
        except ValueError as error:
            raise invalid("grammar", f"is not valid JSON: {error}") from error
        if self.type == "json_schema" and isinstance(schema, dict):
            schema = schema.get("schema", schema)
        if not isinstance(schema, dict):
            raise invalid("grammar", "must have a JSON schema as its value")
        # To TGI, properties mean an object. To JSON Schema, they would allow any other value too.
        implied = {"type": "object"} if "properties" in schema else {}
        return present(json_schema=implied | schema)
