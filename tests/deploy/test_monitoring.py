"""The shipped Prometheus configuration, rules and dashboard, with real Prometheus scraping a loaded server."""

import json
import math
import re
import runpy
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import yaml

from tests.deploy.programs import AUTHORIZED, KEY, ROOT, free_port, program, running
from tests.server.serving import eventually

RULES = ROOT / "deploy/prometheus/alerts.yml"
DASHBOARD = (ROOT / "deploy/grafana/dashboards/latency.json").read_text()
PANELS = {panel["title"]: panel for panel in json.loads(DASHBOARD)["panels"]}
QUERIES = [target["expr"] for panel in json.loads(DASHBOARD)["panels"] for target in panel.get("targets", [])]
REPLY_TOKENS = 120


@pytest.fixture(scope="module")
def config(site, tmp_path_factory):
    """The shipped file, with the addresses of this machine in place of the containers'."""
    folder = tmp_path_factory.mktemp("prometheus")
    (folder / "api-key").write_text(KEY)
    (folder / RULES.name).write_text(RULES.read_text())
    shipped = (ROOT / "deploy/prometheus/prometheus.yml").read_text()
    local = shipped.replace("/tmp/api-key", str(folder / "api-key")).replace(
        "server:8000", httpx.URL(site).netloc.decode()
    )
    (folder / "prometheus.yml").write_text(local)
    return folder / "prometheus.yml"


@pytest.fixture(scope="module")
def query(config):
    settings = yaml.safe_load(config.read_text())
    settings["global"]["scrape_interval"] = "500ms"
    del settings["scrape_configs"][0]["dns_sd_configs"]
    (quick := config.with_name("quick.yml")).write_text(yaml.safe_dump(settings))
    address = f"127.0.0.1:{free_port()}"

    def values(expression):
        for variable, value in (("$__rate_interval", "10m"), ("$model", "bundled"), ("$instance", ".*")):
            expression = expression.replace(variable, value)
        answer = httpx.get(f"http://{address}/api/v1/query", params={"query": expression}).raise_for_status().json()
        return [float(series["value"][1]) for series in answer["data"]["result"]]

    command = [program("prometheus"), f"--config.file={quick}", f"--web.listen-address={address}"]
    command.append(f"--storage.tsdb.path={config.parent}/data")
    with running(command, f"http://{address}/-/ready"):
        eventually(lambda: values("up") == [1])
        yield values


@pytest.fixture(scope="module")
def timings(site, query):
    """Each request's seconds to its first token and to its last, as the client saw them. Most of them queue."""
    body = {"model": "bundled", "prompt": "On the origin of species by means of natural selection", "stream": True}
    body |= {"max_tokens": REPLY_TOKENS, "ignore_eos": True, "context_overflow": "slide"}

    def timed(_):
        began = time.perf_counter()
        with client.stream("POST", "/v1/completions", json=body) as response:
            arrivals = [time.perf_counter() - began for _ in response.raise_for_status().iter_raw()]
        return arrivals[0], arrivals[-1]

    finished = 'sum(tokenmill_request_success_total{model_name="$model"})'
    (before,) = query(finished)
    with httpx.Client(base_url=site, headers=AUTHORIZED, timeout=120) as client, ThreadPoolExecutor(12) as pool:
        seen = list(pool.map(timed, range(72)))
    eventually(lambda: query(finished) == [before + len(seen)])
    return seen


def promtool(*arguments, **options):
    subprocess.run([program("promtool"), *arguments], check=True, **options)


def test_promtool_accepts_the_configuration_and_the_metrics(config, site):
    promtool("check", "config", config)
    promtool("check", "metrics", input=httpx.get(f"{site}/metrics", headers=AUTHORIZED).raise_for_status().content)


def test_alerts_fire_for_a_sick_server_only():
    promtool("test", "rules", ROOT / "tests/deploy/alerts_test.yml")


@pytest.mark.filterwarnings("ignore:Prefer using dashboardv2")
def test_the_dashboard_file_is_what_its_builder_makes():
    built = runpy.run_path(ROOT / "deploy/grafana/build_dashboard.py")["render"]()
    assert json.loads(built) == json.loads(DASHBOARD), "run `make dashboard`"


def test_every_dashboard_query_has_data(query, timings):
    assert len(QUERIES) > 20
    assert [each for each in QUERIES if not (values := query(each)) or not all(map(math.isfinite, values))] == []
    for variable in json.loads(DASHBOARD)["templating"]["list"]:
        metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
        assert query(f'{metric}{{{label}!=""}}')


def test_every_alert_reads_series_that_exist(query):
    rules = yaml.safe_load(RULES.read_text())["groups"][0]["rules"]
    for rule in rules:
        assert query(re.search(r"(tokenmill_\w+|up)(\{.*?\})?", rule["expr"])[0]), rule["alert"]


@pytest.mark.parametrize(("title", "column"), [("First token, p50", 0), ("Whole request, p50", 1)])
def test_the_dashboard_median_is_the_clients_to_within_a_bucket(query, timings, title, column):
    (shown,) = query(PANELS[title]["targets"][0]["expr"])
    seen = statistics.median(timing[column] for timing in timings)
    print(f"{title}: dashboard {shown:.4f} s, client {seen:.4f} s")
    assert 1 / 1.5 < shown / seen < 1.5


def test_one_long_prompt_among_many_short_ones_shows(site, query, timings):
    longest = PANELS["Longest prompt and reply"]["targets"][0]["expr"]
    body = {"model": "bundled", "prompt": "a" * 500, "max_tokens": 1}
    httpx.post(f"{site}/v1/completions", json=body, headers=AUTHORIZED, timeout=120).raise_for_status()
    eventually(lambda: query(longest) == [512])
