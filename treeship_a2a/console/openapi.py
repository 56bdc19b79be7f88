"""The API's description."""

from importlib.metadata import version
from typing import Any

from treeship_a2a.console.alerts import Alert
from treeship_a2a.console.api import OPERATIONS, Document, Operation

_ERRORS = {
    "400": "Bad input. Nothing was written.",
    "401": "No token, or an unknown one.",
    "403": "The token or the console's key lacks the right, or the request is cross-site.",
    "404": "No such record.",
    "409": "Already halted as far, or not halted.",
    "413": "The body is too large.",
    "503": "The ledger or the key cannot be used.",
}
_ERROR_BODY = {
    "type": "object",
    "required": ["status", "error"],
    "properties": {"status": {"const": "error"}, "error": {"type": "string"}},
}


def describe_api() -> Document:
    return {
        "openapi": "3.1.0",
        "info": {"title": "treeship-a2a console", "version": version("treeship-a2a")},
        "servers": [{"url": "."}],
        "security": [{"token": []}],
        "components": {
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
            "schemas": {"Alert": Alert.model_json_schema()},
        },
        "paths": {each.path: {each.method.lower(): _describe(each)} for each in OPERATIONS},
    }


def _describe(operation: Operation) -> Document:
    media = "application/json" if operation.run else "text/event-stream"
    failure = {"application/json": {"schema": _ERROR_BODY}}
    described: Document = {
        "operationId": operation.path.removeprefix("/api/").replace("s/{id}", ""),
        "summary": operation.summary,
        "description": f"Needs a token with the right to {operation.right}."
        if operation.right
        else "Needs any token.",
        "responses": {
            "200": {"description": "Done.", "content": {media: {}}},
            **{code: {"description": text, "content": failure} for code, text in _ERRORS.items()},
        },
    }
    schema: dict[str, Any] = (
        operation.terms.model_json_schema(ref_template="#/components/schemas/{model}")
        if operation.terms
        else {}
    )
    if operation.method == "POST":
        described["description"] += " The terms may be in the query string instead of the body."
        content = {"application/json": {"schema": schema}}
        described["requestBody"] = {"required": True, "content": content}
    elif "{id}" in operation.path:
        name = {"name": "id", "in": "path", "required": True, "schema": {"type": "string"}}
        described["parameters"] = [{**name, "description": "Its id, or (faster) its position."}]
    elif schema:
        fields = schema["properties"].items()
        described["parameters"] = [{"name": n, "in": "query", "schema": s} for n, s in fields]
    return described
