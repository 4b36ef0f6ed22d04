"""`k8s/`, as kustomize renders it."""

import shutil
import tempfile
from functools import cache
from pathlib import Path

import yaml

from tests.deploy import programs
from tests.rig.processes import ROOT

K8S = ROOT / "k8s"
COMPONENTS = tuple(sorted(folder.name for folder in (K8S / "components").iterdir()))


@cache
def render(*components):
    """With these components turned on in the way that a user turns them on."""
    with tempfile.TemporaryDirectory() as scratch:
        file = shutil.copytree(K8S, Path(scratch, "k8s")) / "kustomization.yaml"
        text = file.read_text()
        for name in components:
            text = text.replace(f"#  - components/{name}", f"  - components/{name}")
        assert len(yaml.safe_load(text)["components"] or []) == len(components)
        file.write_text(text)
        return list(yaml.safe_load_all(programs.run("kustomize", "build", file.parent)))


def of_kind(resources, *kinds):
    return {resource["metadata"]["name"]: resource for resource in resources if resource["kind"] in kinds}


def pods(resources):
    """The pod of each workload, by the workload's name."""
    return {name: workload["spec"]["template"] for name, workload in of_kind(resources, "Deployment", "Job").items()}


def containers(pod):
    return [*pod["spec"].get("initContainers", []), *pod["spec"]["containers"]]


def configured(resources, container):
    """The variables that a container gets from ConfigMaps."""
    maps = of_kind(resources, "ConfigMap")
    names = (source["configMapRef"]["name"] for source in container.get("envFrom", []) if "configMapRef" in source)
    return {variable: value for name in names for variable, value in maps[name]["data"].items()}


def alert_rules():
    return yaml.safe_load((K8S / "components/alerts/rules.yaml").read_text())["spec"]
