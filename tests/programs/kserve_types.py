"""Reads an InferenceService's YAML into the kserve package's API types, and prints it back as JSON.

It runs in an environment that has kserve. A field that the types lack, or of another type, fails.
"""

import json
import re
import sys

import kserve
import kubernetes
import yaml


def build(value, type_name):
    if match := re.fullmatch(r"[lL]ist\[(.*)\]", type_name):
        return [build(item, match[1]) for item in require(value, list)]
    if match := re.fullmatch(r"[dD]ict[(\[]str, (.*)[)\]]", type_name):
        return {key: build(item, match[1]) for key, item in require(value, dict).items()}
    if type_name in ("str", "int", "bool"):
        return require(value, {"str": str, "int": int, "bool": bool}[type_name])
    kind = getattr(kserve.models, type_name, None) or getattr(kubernetes.client, type_name)
    attributes = {key: attribute for attribute, key in kind.attribute_map.items()}
    fields = {
        attributes[key]: build(item, kind.openapi_types[attributes[key]])
        for key, item in require(value, dict).items()
    }
    return kind(**fields)  # This raises if a required field is missing.


def require(value, expected):
    if not isinstance(value, expected):
        raise TypeError(f"{value!r} is not a {expected.__name__}")
    return value


service = build(yaml.safe_load(sys.stdin), "V1beta1InferenceService")
print(json.dumps(service.to_dict()))
