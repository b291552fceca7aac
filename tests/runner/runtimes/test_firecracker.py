import os

import pytest
import yaml

from sandbox_runner.runtimes.microvm.machine import Machine, firecracker_configuration

TYPES = {"string": str, "integer": int, "boolean": bool, "array": list, "object": dict}


def faults(value, schema, definitions, where=""):
    """Where `value` departs from a Swagger 2 schema. Firecracker refuses unknown keys too."""
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    if type(value) is not TYPES[schema["type"]] or value not in schema.get("enum", [value]):
        yield where
    elif type(value) is int and not schema.get("minimum", 0) <= value <= schema.get(
        "maximum", value
    ):
        yield where
    elif type(value) is list:
        for item in value:
            yield from faults(item, schema["items"], definitions, where)
    elif type(value) is dict:
        known = schema["properties"]
        for key in {*schema.get("required", ()), *value}:
            if key in known and key in value:
                yield from faults(value[key], known[key], definitions, f"{where}/{key}")
            else:
                yield f"{where}/{key}"


@pytest.mark.long
def test_the_configuration_meets_the_published_api():
    """FIRECRACKER_API_SPEC names firecracker.yaml, from a release or its source."""
    if "FIRECRACKER_API_SPEC" not in os.environ:
        pytest.skip("FIRECRACKER_API_SPEC is not set")
    with open(os.environ["FIRECRACKER_API_SPEC"]) as file:
        definitions = yaml.safe_load(file)["definitions"]
    whole = definitions["FullVmConfiguration"]
    config = firecracker_configuration(Machine(64, 512, "/k", "/i", "198.18.0.2", 0), "/image")
    assert list(faults(config, whole, definitions)) == []
    config["machine-config"] = {"vcpu_count": 64, "memory": 1}
    found = {fault.rpartition("/")[2] for fault in faults(config, whole, definitions)}
    assert found == {"vcpu_count", "memory", "mem_size_mib"}
