import time
from concurrent.futures import ThreadPoolExecutor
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
        60,
    )
    for name, extra in (("local", []), ("ray", ["--ray", cluster[0].address])):
        with started(*arguments, "--out", name, *extra) as process:
            assert process.wait() == 0, process.stderr.read()
    assert Path("ray/sweep.csv").read_text() == Path("local/sweep.csv").read_text()


def test_a_point_lost_with_its_node_is_run_again(cluster, tmp_path):
    made, second = cluster
    lost_node, caught = second.node_id, tmp_path / "caught"

    def router(request, replicas):
        """Holds a point on the second node until that is stopped, so that one is surely lost."""
        import ray

        node = ray.is_initialized() and ray.get_runtime_context().get_node_id()
        if node == lost_node and line_count(tmp_path / "ray/points.jsonl") >= 4:
            caught.touch()
            time.sleep(120)
        time.sleep(0.03 * bool(node))
        return 0

    def stop_halfway():
        wait_until(caught.exists)
        made.remove_node(second)

    options = {"vary": {"step.base_ms": range(1, 25)}, "settings": {"router": router}}
    with ThreadPoolExecutor(1) as helper:
        stopping = helper.submit(stop_halfway)
        on_ray = dagreplay.sweep(FIXTURE, "ray", ray=made.address, **options)
        stopping.result()
    assert on_ray.rows == dagreplay.sweep(FIXTURE, "local", **options).rows
    assert on_ray.exit_code == 0


def test_an_unreachable_cluster_is_a_clear_error(cli):
    pytest.importorskip("ray")
    result = cli("sweep", FIXTURE, "--vary", "lanes=1", "--ray", f"127.0.0.1:{free_port()}")
    assert (result.code, "Cannot reach Ray" in result.err) == (2, True)
