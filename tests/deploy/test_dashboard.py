import json
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from prometheus_client.metrics import MetricWrapperBase

from deploy.manifests import CHART, PROFILES, find_object, render_chart, require_programs
from surecall.core import metrics

DASHBOARD = json.loads((CHART / "dashboards" / "surecall.json").read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel["targets"]]
SUFFIXES = {"counter": ["_total"], "gauge": [""], "histogram": ["_bucket", "_count", "_sum"]}
SERIES = {
    metric._name + suffix: metric
    for metric in vars(metrics).values()
    if isinstance(metric, MetricWrapperBase)
    for suffix in SUFFIXES[metric._type]
}


def extract_series_names(query):
    """Every query here gives each series a selector."""
    return re.findall(r"([\w:]+)\{", query)


@pytest.mark.parametrize("target", [t for t in TARGETS if "vllm:" not in t["expr"]], ids=lambda t: t["expr"])
def test_panels_use_frontend_series_and_labels(target):
    query = target["expr"]
    (metric,) = {SERIES[name] for name in extract_series_names(query)}
    groups = ", ".join(re.findall(r"by \((.*?)\)", query)).split(", ")
    assert {*groups, *re.findall(r"(\w+)=", query)} <= {*metric._labelnames, "namespace", "le"}
    assert set(re.findall(r"\{\{(\w+)\}\}", target["legendFormat"])) <= set(groups)
    assert set(re.findall(r'kind="(\w+)"', query)) <= set(re.findall(r"\w+", metric._documentation))


def test_variables_use_frontend_series():
    queries = [
        variable["query"] for variable in DASHBOARD["templating"]["list"] if variable["type"] == "query"
    ]
    assert {re.match(r"label_values\((\w+),", query)[1] in SERIES for query in queries} == {True}


@require_programs("helm")
@pytest.mark.skipif(not find_spec("vllm"), reason="vLLM is not installed")
def test_panels_and_autoscaler_name_series_that_vllm_declares():
    source = (Path(find_spec("vllm").origin).parent / "v1" / "metrics" / "loggers.py").read_text()
    (trigger,) = find_object(render_chart(PROFILES["production"]), "ScaledObject")["spec"]["triggers"]
    queries = [trigger["metadata"]["query"], *(t["expr"] for t in TARGETS if "vllm:" in t["expr"])]
    series_names = {name for query in queries for name in extract_series_names(query)}
    assert series_names
    assert series_names <= set(re.findall(r'name="(vllm:\w+)"', source))


@require_programs("helm")
def test_chart_ships_the_dashboard_unchanged():
    shipped = find_object(render_chart(PROFILES["production"]), "ConfigMap", "surecall-dashboard")
    assert json.loads(shipped["data"]["surecall.json"]) == DASHBOARD
