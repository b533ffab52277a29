"""Renders the chart, and finds objects in the result."""

import json
import os
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy" / "chart"
PROFILES = {"default": {}} | {
    path.stem: yaml.safe_load(path.read_text()) for path in sorted((ROOT / "deploy" / "examples").iterdir())
}
parametrize_profiles = pytest.mark.parametrize("values", PROFILES.values(), ids=PROFILES)


def require_programs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"not on PATH: {', '.join(missing)} (run .ci/tools)")


def run_tool(*command, stdin="", env=None):
    """Runs a tool with none of the user's settings, so that it cannot find a real cluster or engine."""
    base_env = {"PATH": os.environ["PATH"], "KUBECONFIG": os.devnull}
    return subprocess.run(
        command, input=stdin, env=base_env | (env or {}), capture_output=True, text=True, timeout=60
    )


def check_output(result):
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@cache
def run_helm_template(values_json):
    return run_tool("helm", "template", "surecall", CHART, "--namespace=ai", "--values=-", stdin=values_json)


def render_chart(values):
    documents = yaml.safe_load_all(check_output(run_helm_template(json.dumps(values, ensure_ascii=False))))
    return [document for document in documents if document]


def find_objects(objects, kind):
    return [manifest for manifest in objects if manifest["kind"] == kind]


def find_object(objects, kind, name=None):
    (manifest,) = (
        manifest for manifest in find_objects(objects, kind) if name in (None, manifest["metadata"]["name"])
    )
    return manifest


def build_pods(objects):
    """A Pod for each template, with the claims that its controller would add."""
    for owner in objects:
        spec = owner.get("spec", {})
        spec = spec.get("leaderWorkerTemplate", spec)
        claims = [claim["metadata"]["name"] for claim in spec.get("volumeClaimTemplates", [])]
        volumes = [{"name": name, "persistentVolumeClaim": {"claimName": name}} for name in claims]
        for key in ("template", "leaderTemplate", "workerTemplate"):
            if pod := spec.get(key):
                yield {
                    "apiVersion": "v1",
                    "kind": "Pod",
                    "metadata": pod["metadata"] | {"name": f"{owner['metadata']['name']}-{key.lower()}"},
                    "spec": pod["spec"] | {"volumes": pod["spec"]["volumes"] + volumes},
                }


def get_component(pod):
    return pod["metadata"]["labels"]["app.kubernetes.io/component"]


def find_pod_spec(objects, component):
    (pod,) = (pod["spec"] for pod in build_pods(objects) if get_component(pod) == component)
    return pod


def expand_variables(text, variables):
    """Kubernetes' rule for arguments and variables: $$ is $, and $(NAME) is replaced if it is known."""
    return re.sub(r"\$\$|\$\(([^)]*)\)", lambda m: "$" if m[0] == "$$" else variables.get(m[1], m[0]), text)
