"""Bodies that are cheap to send and dear to parse: each is refused unbuilt, or built in bounded steps."""

import json
import random
import sys
import tracemalloc

import msgspec
import pytest

from coordinator.core.errors import RoutingError
from coordinator.routing import body as body_module
from coordinator.routing import dense_members, json_decoding, json_outline, json_quick_check, json_strings
from coordinator.routing.body import JsonBody
from engine_adapters.apis.fields import REMOVE

TEXTS = ["a", "", "]}", '",', "\\", "\\" * 9, '\\"' * 5, "潮", "\ud83d", ":{[", "pin"]


def random_json(rng, depth=0):
    """As text, since keys must be able to repeat. Returns it with its depth."""
    space = rng.choice(["", "", " ", "\n\t"])
    kind = rng.randrange(4) if 0 < depth < 6 else 1 if depth else 3
    if kind == 0:
        return space + rng.choice(["1", "1.0", "-3e2", "300", "null", "true", "Infinity"]), 0
    if kind == 1:
        return json.dumps(rng.choice(TEXTS), ensure_ascii=rng.random() < 0.5) + space, 0
    children = [random_json(rng, depth + 1) for _ in range(rng.randrange(5))]
    entries = [text if kind == 2 else f"{json.dumps(rng.choice(TEXTS))}{space}:{text}" for text, _ in children]
    text = ("[%s]" if kind == 2 else "{%s}") % (",".join(entries) + space)
    return space + text + space, 1 + max((deep for _, deep in children), default=0)


@pytest.fixture
def decoded(monkeypatch):
    """The texts that were given to the decoder."""
    texts, decode = [], json_decoding._decode
    monkeypatch.setattr(json_decoding, "_decode", lambda text: texts.append(text) or decode(text))
    return texts


@pytest.fixture
def shrink(monkeypatch):
    """Makes small bodies take the path of large ones, cut everywhere."""

    def shrink(rng):
        monkeypatch.setattr(body_module, "SMALL_BYTES", 0)
        monkeypatch.setattr(json_quick_check, "MAX_BYTES", 0)
        monkeypatch.setattr(json_outline, "WINDOW_BYTES", rng.choice([7, 30, 1000]))
        monkeypatch.setattr(json_decoding, "STEP_MARKS", rng.choice([1, 2, 5, 20]))
        monkeypatch.setattr(json_decoding, "STEP_BYTES", rng.choice([3, 20, 1000]))

    return shrink


def test_steps_agree_with_the_standard_library_and_do_bounded_work(shrink, decoded):
    rng = random.Random(1)
    for _ in range(400):
        shrink(rng)
        text, depth = random_json(rng)
        raw, expected = text.encode(errors="surrogatepass"), json.loads(text)
        decoded.clear()
        body = JsonBody.parse(raw, depth)
        assert repr(body.fields) == repr(expected)
        assert sum(map(len, decoded)) <= 4 * len(raw)
        assert max(map(len, decoded)) <= json_decoding.STEP_BYTES + 60
        edits = {rng.choice(TEXTS): rng.choice([REMOVE, 7]) for _ in range(2)}
        kept = [(key, value) for key, value in (expected | edits).items() if value is not REMOVE]
        assert list(json.loads(body.edited(edits)).items()) == kept
        with pytest.raises(RoutingError, match="levels deep"):
            JsonBody.parse(raw, depth - 1)


def test_a_damaged_body_is_refused_exactly_when_the_standard_library_refuses_it(shrink):
    rng, refused = random.Random(2), 0
    for _ in range(1200):
        shrink(rng)
        raw = bytearray(random_json(rng)[0].encode(errors="surrogatepass"))
        for _ in range(rng.randint(1, 2)):
            at = rng.randrange(len(raw) + 1)
            raw[at : at + rng.randrange(2)] = rng.choice([b"", b"[]", b"][", b"}{", *(b"%c" % c for c in b'{}[]",:\\')])
        try:
            expected = json.loads(raw)
        except ValueError:
            expected = None
        try:
            assert repr(JsonBody.parse(bytes(raw), 20).fields) == repr(expected)
        except RoutingError as error:
            assert error.code == "invalid_json" and not isinstance(expected, dict), raw
            refused += 1
    assert 600 < refused < 1150


def listing(entry, count):
    return b'{"prompt":"hi","x":[%b]}' % b",".join([entry] * count)


@pytest.mark.parametrize(
    ("make", "limit"),
    [
        (lambda: listing(b"[" * 100 + b"]" * 100, 20_000), r"\d lists and objects"),
        (lambda: listing(b"[" * 100 + b"]" * 100, 500), r"\d lists and objects"),
        (lambda: listing(b"{}", 100_000), "lists and objects"),
        (lambda: listing(b'"ab"', 200_000), "strings, lists and objects"),
        (lambda: b'{"x":[%b1]}' % (b"1," * (1 << 22)), "4194304 values"),
        (lambda: b'{%b"a":1}' % (b'"a":1,' * 5000), "4096 top-level members"),
        (lambda: b'{"a":%b,"a":1}' % (b"[" * 200 + b"]" * 200), "128 levels"),
        (lambda: b'{"b":{"a":%b,"a":1}}' % (b"[" * 200 + b"]" * 200), "128 levels"),
        (lambda: json.dumps({"a": "x" * 200_000}).encode("utf-16"), "UTF-8"),
    ],
    ids=["nested", "small", "objects", "texts", "numbers", "members", "repeated key", "repeated inner key", "utf-16"],
)
def test_past_a_limit_nothing_is_built_and_the_limit_is_named(decoded, make, limit):
    with pytest.raises(RoutingError, match=limit):
        JsonBody.parse(make(), 128)
    assert not decoded


def test_a_million_ids_are_built_in_steps_and_edited_without_a_second_parse(decoded):
    ids = list(range(100_000)) * 10
    body = JsonBody.parse(msgspec.json.encode({"model": "m", "prompt": ids}), 128)
    assert body.fields["prompt"] == ids
    assert max(text.count(b",") for text in decoded) <= json_decoding.STEP_MARKS
    decoded.clear()
    assert body.edited({"model": "n"}) == body.raw.replace(b'"m"', b'"n"')
    assert body.edited({"salt": 1}) == body.raw[:-1] + b',"salt":1}'
    assert sum(map(len, decoded)) < 100


def test_a_long_conversation_is_within_the_limits():
    call = {"id": "c", "type": "function", "function": {"name": "ls", "arguments": "{}"}}
    turn = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "c", "content": "ok"}]
    fields = {"messages": turn * 5000, "logit_bias": {str(token): -100 for token in range(50_000)}}
    assert json.loads(JsonBody.parse(msgspec.json.encode(fields), 128).edited({"a": 1})) == fields | {"a": 1}
    for messages in (turn * 2500, [{"role": "user", "content": "ok"}] * 10_000):
        assert JsonBody.parse(msgspec.json.encode({"messages": messages}), 128).fields == {"messages": messages}


def test_dense_members_are_checked_and_passed_on_but_not_built(shrink, monkeypatch):
    rng, unbuilt = random.Random(4), 0
    monkeypatch.setattr(dense_members, "BYTES_PER_WEIGHT", 1000)
    for _ in range(300):
        shrink(rng)
        monkeypatch.setattr(dense_members, "FREE_WEIGHT", limit := rng.randrange(12, 40))
        text, _ = random_json(rng)
        raw, expected = text.encode(errors="surrogatepass"), json.loads(text)
        body = JsonBody.parse(raw, 20)
        assert json.loads(JsonBody.of(body.fields).raw) == expected
        built = {key: value for key, value in body.fields.items() if not isinstance(value, dense_members.Unbuilt)}
        assert weight(built) <= limit + len(raw) // 1000
        for key in body.fields.keys() - built.keys():
            member, unbuilt = body.fields[key], unbuilt + 1
            assert not body.is_whole
            if isinstance(expected[key], list) and expected[key]:
                assert (member.entries, member.start) == (len(expected[key]), expected[key][: len(member.start)])
            at = rng.choice([at for at in range(len(raw)) if raw[at] in b",:"])
            try:
                json.loads(damaged := raw[:at] + b"," + raw[at:])
            except ValueError:
                with pytest.raises(RoutingError, match="not valid JSON"):
                    JsonBody.parse(damaged, 20)
    assert unbuilt > 50


def weight(value):
    if isinstance(value, dict):
        return 3 + len(value) + sum(map(weight, value.values()))
    return 3 + sum(map(weight, value)) if isinstance(value, list) else isinstance(value, str)


def test_a_long_string_is_decoded_in_parts_wherever_its_escapes_fall(monkeypatch):
    rng = random.Random(5)
    atoms = [
        "a",
        "u",
        "é",
        "潮",
        "🌊",
        r"\\",
        r"\n",
        r"\"",
        r"\u6f6e",
        r"\ud83c\udf0a",
        r"\ud83c",
        r"\udf0a",
        r"\\ud83c",
    ]
    for _ in range(1500):
        monkeypatch.setattr(json_strings, "PART_BYTES", rng.randrange(20, 40))
        content = "".join(rng.choices(rng.sample(atoms, 3), k=40))
        steps = json_strings.decode_string(memoryview(content.encode()), json_decoding.decode, 0)
        assert body_module._finish(steps) == json.loads(f'"{content}"')


def numbered(entry, count):
    return b",".join(entry % number for number in range(1_000_000, 1_000_000 + count))


@pytest.mark.parametrize(
    "make",
    [
        lambda: b'{"x":[%b]}' % numbered(b'{"a":0.%d12345678}', 60_000),
        lambda: b'{"messages":[%b]}' % b",".join([b'{"role":"user","content":"a"}'] * 24_000),
        lambda: b'{"prompt":[%b]}' % b",".join([b"[%b1]" % (b"300," * 300)] * 900),
        lambda: b'{"prompt":"%b\\ud83c\\udf0a"}' % (b"word " * 900_000),
        lambda: b'{"prompt":[%b]}' % b", ".join([b'"a"'] * 80_000),
    ],
    ids=["small objects", "short messages", "rows of numbers", "one emoji", "letters"],
)
def test_parsing_takes_memory_in_proportion_to_the_body(make):
    raw = make()
    tracemalloc.start()
    try:
        JsonBody.parse(raw, 128)
        assert tracemalloc.get_traced_memory()[1] < 4.8 * len(raw)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("number", [b"300", b"-9", b"1e1"])
def test_short_numbers_take_less_than_ten_times_their_text(number):
    raw = listing(number, 400_000)
    numbers = JsonBody.parse(raw, 128).fields["x"]
    assert sys.getsizeof(numbers) + 32 * len(set(map(id, numbers))) < 5 * len(raw)


def test_brackets_in_the_strings_among_many_numbers_are_text(monkeypatch):
    rng = random.Random(3)
    monkeypatch.setattr(body_module, "SMALL_BYTES", 0)
    monkeypatch.setattr(json_quick_check, "MAX_BYTES", 0)
    for _ in range(200):
        monkeypatch.setattr(json_outline, "WINDOW_BYTES", rng.randrange(20, 200))
        entries = [rng.choice(["[[,", "]]}", *TEXTS]) if rng.random() < 0.1 else 12345 for _ in range(50)]
        body = JsonBody.parse(json.dumps({"prompt": entries, "a,b": "{"}).encode(), 2)
        assert (body.fields["prompt"], body.values) == (entries, 52)


def test_a_very_long_string_is_passed_on_unread_and_a_very_long_key_refused(monkeypatch):
    for module in (json_outline, json_decoding):
        monkeypatch.setattr(module, "LONG_STRING_BYTES", 1000)
    monkeypatch.setattr(json_strings, "MAX_TEXT_BYTES", 10_000)
    monkeypatch.setattr(json_outline, "WINDOW_BYTES", 100)
    monkeypatch.setattr(json_quick_check, "MAX_BYTES", 0)
    monkeypatch.setattr(json_decoding, "STEP_BYTES", 100)
    long = "x" * 20_000
    fields = {"a": [1, {"b": long}], "c": 2}
    body = JsonBody.parse(json.dumps(fields).encode(), 128)
    assert isinstance(body.fields["a"][1]["b"], msgspec.Raw)
    assert json.loads(body.edited({"c": 3})) == fields | {"c": 3}
    assert json.loads(JsonBody.of(body.fields).raw) == fields
    with pytest.raises(RoutingError, match="a key of more than"):
        JsonBody.parse(json.dumps({long: 1}).encode(), 128)


def test_a_body_that_is_mostly_text_is_held_to_the_same_depth_under_a_repeated_key():
    rng = random.Random(7)
    for _ in range(300):
        text = json.dumps("".join(rng.choices('[]{}",\\ a', k=rng.randrange(40))))
        depth = rng.randrange(1, 9)
        nested = f"[{text}," * (depth - 1) + text + "]" * (depth - 1)
        raw = f'{{"x":{nested},"pad":"{"[" * 20_000}","x":{text}}}'.encode()
        assert (json_quick_check.values_if_mostly_text(raw, 4, 1 << 20) is not None) == (depth <= 4)
        if depth <= 4:
            assert JsonBody.parse(raw, 4).fields == json.loads(raw)
        else:
            with pytest.raises(RoutingError, match="more than 4 levels"):
                JsonBody.parse(raw, 4)


@pytest.mark.parametrize("part_bytes", [1, 2, 3, 7, 40])
def test_the_quick_check_agrees_with_the_outline_wherever_its_parts_end_and_whatever_it_remembers(
    monkeypatch, part_bytes
):
    monkeypatch.setattr(json_quick_check, "PART_BYTES", part_bytes)
    monkeypatch.setattr(json_quick_check, "MAX_REMEMBERED_PARTS", 50)
    monkeypatch.setattr(json_quick_check, "_remembered", {})
    rng = random.Random(part_bytes)
    for _ in range(100):
        text, depth = random_json(rng)
        raw = text.encode(errors="surrogatepass")
        values = body_module._finish(json_outline.find_outline(raw, depth, 1 << 20)).values
        assert json_quick_check.values_if_mostly_text(raw, depth, 1 << 20) == values
        assert json_quick_check.values_if_mostly_text(raw, depth - 1, 1 << 20) is None
        assert len(json_quick_check._remembered) <= 50


def test_a_large_body_can_be_as_deep_as_the_highest_setting_allows():
    numbers = b"300," * 300_000
    raw = b'{"a":%b%b%b1%b}' % (b"[" * 240, numbers, b"[" * 259, b"]" * 499)
    assert JsonBody.parse(raw, 500).is_whole
    assert JsonBody.parse(b'{"a":%b%b1%b}' % (b"[" * 499, numbers, b"]" * 499), 500).is_whole
