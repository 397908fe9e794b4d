"""docs/configuration.md and the JSON Schema keep up with the code."""

import argparse
import re
from pathlib import Path

import jsonschema_rs
import msgspec
import pytest
import trustme
import yaml
from msgspec import inspect

from coordinator.config.flags import add_config_arguments
from coordinator.config.schema import Config
from coordinator.config.schema_cli import config_schema
from tests.support.config import load_config

PAGE = (Path(__file__).parents[2] / "docs" / "configuration.md").read_text()
EXAMPLES = re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)
OF_ONE_INSTANCE = {"url", "id", "traffic_share"}
HEADINGS = {
    "Scheduling": "scheduler",
    "KvAffinity": "scheduler.kv_affinity",
    "ClientKey": "api_keys",
    "ModelConfig": "models",
    "InstanceConfig": "instances",
    "InstanceSettings": "instances",
    "KvEvents": "kv_events",
    "RankRange": "kv_events.ranks",
}


def sections(kind):
    if isinstance(kind, inspect.StructType):
        yield kind
        for field in kind.fields:
            yield from sections(field.type)
    for inner in getattr(kind, "types", ()) or filter(None, [getattr(kind, "item_type", None)]):
        yield from sections(inner)


def rows_under(heading):
    text = PAGE.partition(f"# `{heading}`\n")[2].partition("\n#")[0]
    return dict(re.findall(r"^\| `(\w+)` \| (.*?) ?\|", text, re.MULTILINE))


def test_every_key_is_described_with_its_default():
    root, *others = sections(inspect.type_info(Config))
    for field in root.fields:
        assert f"# `{field.name}`\n" in PAGE
    for section in others:
        name = section.cls.__name__
        rows = rows_under(HEADINGS.get(name, name.lower()))
        assert rows.keys() - OF_ONE_INSTANCE == {field.name for field in section.fields} - OF_ONE_INSTANCE, name
        for field in section.fields:
            if isinstance(field.default, bool | int | float | str) and field.default != "":
                assert yaml.safe_load(rows[field.name].split("`")[1]) == field.default, field.name


def test_every_flag_is_described():
    parser = argparse.ArgumentParser(add_help=False)
    add_config_arguments(parser)
    assert set(re.findall(r"--[a-z-]+", parser.format_usage())) == set(re.findall(r"^\| `(--[a-z-]+)", PAGE, re.M))


@pytest.mark.parametrize("number", range(len(EXAMPLES)))
def test_the_examples_load_and_fit_the_schema(tmp_path, number):
    example = EXAMPLES[number]
    certificate = trustme.CA().issue_cert("localhost")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    certificate.private_key_pem.write_to_path(tmp_path / "key.pem")
    (tmp_path / "fleet.yaml").write_text(example)
    config = load_config(tmp_path / "fleet.yaml", {name: name for name in re.findall(r"\$\{(\w+)\}", example)})
    validator = jsonschema_rs.validator_for(config_schema())
    validator.validate(yaml.safe_load(example))
    validator.validate(msgspec.json.decode(msgspec.json.encode(config)))


@pytest.mark.parametrize(
    "wrong",
    [
        {"listen": {"prot": 1}},
        {"listen": {"port": "x"}},
        {"listen": {"processes": 257}},
        {"models": [{"instances": [{}]}]},
    ],
)
def test_the_schema_refuses_what_check_refuses(wrong):
    assert not jsonschema_rs.is_valid(config_schema(), wrong)
