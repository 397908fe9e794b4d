import json
import random

import pytest

from coordinator.core.errors import RoutingError
from coordinator.routing.body import JsonBody
from engine_adapters.apis.fields import REMOVE

TEXTS = ["a", "", "}", '",', "\\", "潮", "\ud83d", ":{", "pin"]


def random_value(rng, depth=0):
    kind = rng.randrange(6 if depth < 3 else 4)
    if kind == 4:
        return [random_value(rng, depth + 1) for _ in range(rng.randrange(3))]
    if kind == 5:
        return random_object(rng, depth + 1)
    return [rng.choice(TEXTS), rng.getrandbits(80), rng.random(), None][kind]


def random_object(rng, depth=0):
    return {rng.choice(TEXTS): random_value(rng, depth) for _ in range(rng.randrange(5))}


def test_edits_agree_with_a_dictionary():
    rng = random.Random(7)
    for _ in range(2000):
        fields = random_object(rng)
        text = json.dumps(fields, indent=rng.choice([None, 0, "\t"]), ensure_ascii=rng.random() < 0.5)
        body = JsonBody.parse(f" {text}\r\n".encode(errors="surrogatepass"), 10)
        edits = {rng.choice(TEXTS): rng.choice([REMOVE, random_value(rng)]) for _ in range(rng.randrange(3))}
        expected = [(key, value) for key, value in (fields | edits).items() if value is not REMOVE]
        assert list(json.loads(body.edited(edits)).items()) == expected


def test_damaged_bodies_are_refused_or_edited_but_never_crash():
    rng = random.Random(8)
    refused = 0
    for _ in range(3000):
        raw = bytearray(json.dumps(random_object(rng)).encode())
        for _ in range(rng.randrange(3)):
            raw[rng.randrange(len(raw))] = rng.choice(b'{}[]",:\\ \x00\xff1e')
        try:
            body = JsonBody.parse(bytes(raw), 10)
        except RoutingError as error:
            assert error.code in ("invalid_json", "json_too_deep")
            refused += 1
        else:
            assert json.loads(body.edited({"x": 1})) == json.loads(raw) | {"x": 1}
    assert 0 < refused < 3000


def test_other_values_keep_their_bytes():
    raw = b'{"z" : 1.10,"big":12345678901234567890123,"s":"\\u0041", "n":{ "b":1e2 }}'
    body = JsonBody.parse(raw, 10)
    assert body.edited({}) is raw
    assert body.edited({"k": 2}) == raw[:-1] + b',"k":2}'
    assert body.edited({"big": 2}) == b'{"z":1.10,"big":2,"s":"\\u0041","n":{ "b":1e2 }}'


def test_a_field_cannot_be_smuggled_by_escaping_or_repeating_its_key():
    body = JsonBody.parse(b'{"pin":1,"a":0,"\\u0070in":2}', 10)
    assert body.edited({"pin": REMOVE}) == b'{"a":0}'


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_encodings_that_the_engines_read_are_read(encoding):
    body = JsonBody.parse('{"prompt":"潮"}'.encode(encoding), 10)
    assert json.loads(body.edited({"k": 1})) == {"prompt": "潮", "k": 1}


@pytest.mark.parametrize("depth", [5, 100_000])
def test_depth_is_limited(depth):
    JsonBody.parse(b'{"a":[[[1]]]}', 4)
    with pytest.raises(RoutingError, match="more than 4 levels"):
        JsonBody.parse(b'{"a":%b%b}' % (b"[" * (depth - 1), b"]" * (depth - 1)), 4)
