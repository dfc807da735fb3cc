"""Validate deploy/rayjob.yaml against the RayJob schema of a KubeRay release.

python deploy/validate_rayjob.py KUBERAY/ray-operator/config/crd/bases/ray.io_rayjobs.yaml
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import jsonschema
import yaml


def forbid_unknown_fields(schema: dict[str, Any]) -> None:
    """Modify `schema` to reject undeclared fields, as `kubectl apply` does."""
    if "properties" in schema and not schema.get("x-kubernetes-preserve-unknown-fields"):
        schema["additionalProperties"] = False
    for child in [*schema.get("properties", {}).values(), schema.get("items")]:
        if child:
            forbid_unknown_fields(child)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("crd", type=Path, help="KubeRay's CustomResourceDefinition of RayJob")
    parser.add_argument("--manifest", type=Path, default=Path(__file__).with_name("rayjob.yaml"))
    options = parser.parse_args()

    [job] = [item for item in yaml.safe_load_all(options.manifest.read_text()) if item["kind"] == "RayJob"]
    crd = yaml.safe_load(options.crd.read_text())["spec"]
    schemas = {f"{crd['group']}/{version['name']}": version["schema"] for version in crd["versions"]}
    schema = schemas[job["apiVersion"]]["openAPIV3Schema"]
    forbid_unknown_fields(schema)
    if errors := list(jsonschema.Draft4Validator(schema).iter_errors(job)):
        sys.exit("\n".join(f"{error.json_path}: {error.message}" for error in errors))
    print(f"{options.manifest} is a valid {job['apiVersion']} RayJob.")


if __name__ == "__main__":
    main()
