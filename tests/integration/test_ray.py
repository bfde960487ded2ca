import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

import dagreplay
from benchmarks.servers import free_port
from tests.support.processes import line_count, started, wait_until
from tests.support.traces import FIXTURE, synthetic

pytestmark = pytest.mark.integration
ON_LOOPBACK = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@pytest.fixture
def cluster(monkeypatch):
    for name, value in ON_LOOPBACK.items():
        monkeypatch.setenv(name, value)
    utilities = pytest.importorskip("ray.cluster_utils")
    node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 100 * 2**20}
    made = utilities.Cluster(initialize_head=True, head_node_args={**node, "include_dashboard": False})
    try:
        yield made, made.add_node(**node)
    finally:
        made.shutdown()


def test_a_search_on_ray_gives_the_local_table(cluster):
    arguments = (
        "sweep",
        synthetic("agents --plays 24"),
        "--find",
        "lanes",
        "--vary",
        "max_sequences=2,4",
        "--ttft-ms",
        300,
        "--budget-requests",
        20_000,
    )
    for name, extra in (("local", []), ("ray", ["--ray", cluster[0].address])):
        with started(*arguments, "--out", name, *extra) as process:
            assert process.wait() == 0, process.stderr.read()
    assert Path("ray/sweep.csv").read_text() == Path("local/sweep.csv").read_text()


def sweep_rows(folder, address, doomed_node):
    def router(request, replicas):
        """Holds a point on the doomed node until that is stopped, so that one is surely lost."""
        import ray

        node = ray.is_initialized() and ray.get_runtime_context().get_node_id()
        if node == doomed_node and line_count(folder / "points.jsonl") >= 8:
            (folder / "caught").touch()
            time.sleep(120)
        time.sleep(0.03 * bool(node))
        return 0

    return dagreplay.sweep(
        FIXTURE, folder, ray=address, vary={"step.base_ms": range(1, 25)}, settings={"router": router}
    ).rows


def test_a_point_lost_with_its_node_is_run_again(cluster, tmp_path):
    made, second = cluster
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as driver:
        on_ray = driver.submit(sweep_rows, tmp_path / "ray", made.address, second.node_id)
        wait_until((tmp_path / "ray/caught").exists)
        made.remove_node(second)
    assert on_ray.result() == sweep_rows(tmp_path / "local", None, second.node_id)
    assert [row["status"] for row in on_ray.result()] == ["ok"] * 24


def test_an_unreachable_cluster_is_a_clear_error(cli):
    pytest.importorskip("ray")
    result = cli("sweep", FIXTURE, "--vary", "lanes=1", "--ray", f"127.0.0.1:{free_port()}")
    assert (result.code, "Cannot reach Ray" in result.err) == (2, True)
