"""/openapi.json, against the OpenAPI specification and the server's real answers."""

import base64
import json

import jsonschema
import openapi_spec_validator

from tests.server.serving import served
from tests.server.test_protocol import message_of


def test_it_is_valid_and_each_route_answers_as_it_says(server, photo):
    document = server.call("/openapi.json").json
    openapi_spec_validator.validate(document)
    images = json.dumps({"images": [base64.b64encode(photo).decode(), "AAAA"]}).encode()
    bodies = {"/classify": images, "/embed": images, "/v2/models/tiny/infer": message_of(photo)}
    assert {*bodies, "/health", "/metrics", "/v2/models/tiny/config"} <= document["paths"].keys()

    def check(value, described):
        jsonschema.validate(value, described["content"]["application/json"]["schema"] | {"components": components})

    components = document["components"]
    for path, methods in document["paths"].items():
        (operation,), body = methods.values(), bodies.get(path)
        assert list(methods) == ["post" if body else "get"]
        reply = server.call(path + "?min_probability=1&thumbnail=true" * (path == "/classify"), body)
        assert reply.status == 200
        assert all(reply.headers[name] for name in operation["responses"]["200"]["headers"])
        if path != "/metrics":
            check(reply.json, operation["responses"]["200"])
        if body:
            check(json.loads(body), operation["requestBody"])
            check(server.call(path, b"{").json, operation["responses"]["default"])
        if path == "/classify":
            assert {*reply.json[0], *reply.json[1]} == components["schemas"]["Result"]["properties"].keys()
    assert document["security"] == []


def test_it_says_when_a_key_is_needed(tiny_file, monkeypatch):
    monkeypatch.setenv("RESRUN_API_KEY", "sesame")
    with served("--model", tiny_file) as server:
        document = server.call("/openapi.json", None, {"Authorization": "Bearer sesame"}).json
        assert document["security"] == [{"key": []}]
        for path, methods in document["paths"].items():
            assert (server.call(path).status == 401) == (methods.get("get", {}).get("security") != [])
