"""The routes' schema, in OpenAPI 3.1."""

from typing import Any, get_args

from resrun.models.results import Reason
from resrun.server import protocol
from resrun.server.access import HEALTH_PATHS
from resrun.server.limits import Limits
from resrun.server.service import DEFAULT_TOPK, DIGEST_HEADER
from resrun.version import __version__

Json = dict[str, Any]

_TEXT, _INTEGER, _NUMBER, _BOOLEAN = ({"type": kind} for kind in ("string", "integer", "number", "boolean"))
_FILE = {"type": "string", "format": "binary"}
_FRACTION = _NUMBER | {"minimum": 0, "maximum": 1}
_DIGEST = {DIGEST_HEADER: {"description": "The model that answered, as sha256:HEX.", "schema": _TEXT}}


def _object(required: Json, **optional: Json) -> Json:
    return {"type": "object", "required": list(required), "properties": required | optional}


def _list(items: Json, **bounds: int) -> Json:
    return {"type": "array", "items": items, **bounds}


def _named(schema: str) -> Json:
    return {"$ref": f"#/components/schemas/{schema}"}


def _json(schema: Json) -> Json:
    return {"application/json": {"schema": schema}}


_PATH = {"path": {"type": ["string", "null"], "description": "The file's name in a form."}}
_FAULT = _TEXT | {"description": "Why this image cannot be read. It then has no other result."}
_TENSOR = {"name": _TEXT, "datatype": {"enum": [protocol.DATATYPE, protocol.BYTES]}, "shape": _list(_INTEGER)}
_PARAMETERS = {"type": "object"}
_SCHEMAS = {
    "Prediction": _object({"index": _INTEGER, "label": _TEXT, "probability": _FRACTION}),
    "Result": _object(
        _PATH,
        predictions=_list(_named("Prediction")),
        unsure=_BOOLEAN,
        reason={"enum": get_args(Reason), "description": "Why it is unsure."},
        thumbnail=_TEXT | {"description": "A data: URL of what the model saw."},
        error=_FAULT,
    ),
    "Embedding": _object(_PATH, embedding=_list(_NUMBER), error=_FAULT),
    "Error": _object({"error": _TEXT}),
    "Readiness": _object({"ready": _BOOLEAN}),
    "Tensor": _object(_TENSOR, data=_list({}), parameters=_PARAMETERS),
}


def _operation(name: str, summary: str, content: Json, headers: Json | None = None, **more: Any) -> Json:
    responses = {
        "200": {"description": summary, "content": content, "headers": headers or {}},
        "default": {"description": "A refusal. After 503, try again.", "content": _json(_named("Error"))},
    }
    return {"operationId": name, "summary": summary, "responses": responses, **more}


def _get(name: str, summary: str, schema: Json, headers: Json | None = None) -> Json:
    return {"get": _operation(name, summary, _json(schema), headers)}


def _readiness(name: str, not_ready: int) -> Json:
    path = _get(name, "Whether the model has warmed up.", _named("Readiness"))
    path["get"]["responses"][str(not_ready)] = {"description": "Not yet.", "content": _json(_named("Readiness"))}
    return path


def _upload(name: str, summary: str, result: str, limits: Limits, **query: Json) -> Json:
    several = {"minItems": 1, "maxItems": limits.images}
    content = _json(_object({"images": _list(_TEXT | {"contentEncoding": "base64"}, **several)})) | {
        "multipart/form-data": {"schema": _object({"file": _list(_FILE, **several)})},
        "application/octet-stream": {"schema": _FILE},
    }
    body = {"description": f"Image files, in at most {limits.body:,} bytes.", "required": True, "content": content}
    parameters = [{"name": key, "in": "query", "schema": schema} for key, schema in query.items()]
    answer = _json(_list(_named(result)))
    return {"post": _operation(name, summary, answer, _DIGEST, requestBody=body, parameters=parameters)}


def _protocol_paths(model: str) -> Json:
    tensors, outputs = _list(_named("Tensor")), _list(_object({"name": _TEXT}, parameters=_PARAMETERS))
    asked = _json(_object({"inputs": tensors}, id=_TEXT, outputs=outputs, parameters=_PARAMETERS))
    answer = _json(_object({"model_name": _TEXT, "outputs": tensors}, id=_TEXT, parameters=_PARAMETERS))
    binary = {"application/octet-stream": {"schema": _FILE}}
    length = {"name": protocol.HEADER_LENGTH, "in": "header", "schema": _INTEGER}
    body = {"required": True, "content": asked | binary}
    infer = _operation("infer", "The logits of x.", answer | binary, _DIGEST, requestBody=body, parameters=[length])
    metadata = _object({"name": _TEXT, "platform": _TEXT, "inputs": tensors, "outputs": tensors})
    config = _object({"name": _TEXT, "max_batch_size": _INTEGER})
    return {
        "/v2": _get("server", "The server's metadata.", _object({"version": _TEXT, "extensions": _list(_TEXT)})),
        "/v2/health/live": _get("live", "Whether the server runs.", _object({"live": _BOOLEAN})),
        "/v2/health/ready": _readiness("ready", 400),
        model: _get("model", "The model's metadata.", metadata, _DIGEST),
        f"{model}/config": _get("config", "Triton's model configuration.", config, _DIGEST),
        f"{model}/ready": _readiness("modelReady", 400),
        f"{model}/infer": {"post": infer},
    }


def document(name: str, limits: Limits, needs_key: bool) -> Json:
    query: dict[str, Json] = {
        "topk": _INTEGER | {"minimum": 1, "description": f"Default: {DEFAULT_TOPK}, or all above their thresholds."},
        "min_probability": _FRACTION | {"description": "Below this, an image is unsure."},
        "thumbnail": _BOOLEAN,
    }
    paths = {
        "/classify": _upload("classify", "Each image's likeliest classes.", "Result", limits, **query),
        "/embed": _upload("embed", "Each image's pooled features.", "Embedding", limits),
        "/health": _readiness("health", 503),
        "/metrics": {"get": _operation("metrics", "Prometheus metrics.", {"text/plain": {"schema": _TEXT}})},
    } | _protocol_paths(f"/v2/models/{name}")
    for path in HEALTH_PATHS:
        paths[path]["get"]["security"] = []
    return {
        "openapi": "3.1.0",
        "info": {"title": f"resrun: {name}", "version": __version__},
        "servers": [{"url": "."}],  # relative to this document, so that a proxy may add a prefix
        "paths": paths,
        "components": {"schemas": _SCHEMAS, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
        "security": [{"key": []}] * needs_key,
    }
