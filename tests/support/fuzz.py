"""Requests drawn from a server's own schema, with values at and past each limit."""

import json
import math
from contextlib import closing
from http.client import IncompleteRead

CHAT = [{"role": "user", "content": "Hi"}]
# The least that each route answers briefly.
ROUTES = {
    "/v1/completions": {"prompt": "Hi", "max_tokens": 2},
    "/v1/chat/completions": {"messages": CHAT, "max_tokens": 2},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 2},
    "/v1/messages": {"messages": CHAT, "max_tokens": 2},
}
EDGES = [2**bits + step for bits in (31, 32, 63, 64) for step in (-1, 0)]
INTEGERS = [0, 1, 2, 3, 20, 21, -1, -2, 49154, 49155, *EDGES, *(-edge for edge in EDGES)]
NUMBERS = [0, 1, 2, 0.5, -1, -2, 1e-6, 1e-30, 1e-46, 1e30, 1e39, math.inf, -math.inf, math.nan]
# None names a place, so the server is never sent to fetch anything.
STRINGS = ["", "a", " ", "\0", "\ud800", "é" * 40, "(", "[a-z]+", "{}", "auto", "fast"]
COUNTS = 0, 1, 1, 2, 4, 5, 127, 128, 129, 1024, 1025
# Further choices of a route's own would be work that was asked for, and no fault.
LARGEST = {"n": 3, "best_of": 3}
PATIENCE_SECONDS = 3


def post(server, route, body, seconds=600):
    """The status and the text, or None if it breaks off. A slow answer is cancelled."""
    with closing(server.connect()) as connection:
        connection.timeout = seconds
        connection.request("POST", route, json.dumps(body), {"Content-Type": "application/json"})
        try:
            reply = connection.getresponse()
            return reply.status, reply.read(2**20).decode(errors="replace")
        except (TimeoutError, IncompleteRead):
            return None, ""


class Fuzzer:
    def __init__(self, server, model, chance):
        with closing(server.connect()) as connection:
            connection.request("GET", "/openapi.json")
            self._api = json.load(connection.getresponse())
        self._model, self._chance = model, chance

    def _resolved(self, schema):
        name = schema.get("$ref", "").rpartition("/")[2]
        return self._api["components"]["schemas"][name] if name else schema

    def fields(self, route):
        body = self._api["paths"][route]["post"]["requestBody"]["content"]["application/json"]
        return self._resolved(body["schema"])["properties"]

    def _value(self, schema, depth=0):
        schema, choose = self._resolved(schema), self._chance.choice
        if options := schema.get("anyOf") or schema.get("oneOf"):
            return self._value(choose([o for o in options if o.get("type") != "null"]), depth)
        if "enum" in schema or "const" in schema:
            return choose(schema.get("enum") or [schema.get("const")])
        match schema.get("type"):
            case "array" if depth < 4:
                item, count = schema.get("items", {}), choose(COUNTS)
                if count > 5 and not depth and item.get("type") in ("integer", "string"):
                    return [n if item["type"] == "integer" else f"w{n}" for n in range(count)]
                return [self._value(item, depth + 1) for _ in range(min(count, 2))]
            case "object" if depth < 4:
                return self._object(schema, depth + 1)
            case kind:
                values = {"integer": INTEGERS, "number": NUMBERS, "boolean": [True, False]}
                return choose(values.get(kind, STRINGS))

    def _object(self, schema, depth):
        if fields := schema.get("properties"):
            names = {*schema.get("required", ()), self._chance.choice(list(fields))}
            return {name: self._value(fields[name], depth) for name in sorted(names)}
        values = schema.get("additionalProperties")
        value = self._value(values if isinstance(values, dict) else {}, depth)
        return dict.fromkeys(map(str, range(self._chance.choice(COUNTS))), value)

    def requests(self):
        """Each field has its turn, with up to two others."""
        turns = [(route, name) for route in ROUTES for name in self.fields(route)]
        while True:
            for route, name in self._chance.sample(turns, len(turns)):
                fields = self.fields(route)
                names = name, *self._chance.sample(list(fields), self._chance.randrange(3))
                drawn = {name: self._value(fields[name]) for name in names}
                drawn |= {k: most for k, most in LARGEST.items() if 3 < (drawn.get(k) or 0) < 2**16}
                yield route, {"model": self._model} | ROUTES[route] | drawn
