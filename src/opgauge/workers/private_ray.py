"""A program that runs a Ray node on loopback alone. It prints the cluster's address, and ends when its stdin closes.

usage: python -m opgauge.workers.private_ray [ADDRESS]. With an address it joins another such node's cluster.
"""

import os
import sys
import tempfile

LOOPBACK = "127.0.0.1"
# Jobs and outcomes travel inside the calls, so the object store stays empty. This is about the least that Ray takes.
OBJECT_STORE_BYTES = 100 * 2**20


def main(address: str | None) -> None:
    # The first switch keeps every server on loopback. Ray reads them when it is imported.
    os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
    from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    class QuietNode(Node):  # type: ignore[misc]
        """A node without the API server, which contacts clouds' metadata services even with the dashboard off."""

        def start_api_server(self, **_: object) -> None:
            """Starts nothing."""

    ensure_token_if_auth_enabled(create_token_if_missing=True)
    with tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True) as folder:
        parameters = RayParams(
            gcs_address=address,
            node_ip_address=LOOPBACK,
            include_dashboard=False,
            no_monitor=True,
            include_log_monitor=False,
            dashboard_agent_listen_port=0,
            object_store_memory=OBJECT_STORE_BYTES,
            temp_dir=folder,
        )
        node = QuietNode(parameters, head=address is None, shutdown_at_exit=False)
        try:
            print(node.address, flush=True)
            sys.stdin.read()
        finally:
            node.kill_all_processes(check_alive=False, allow_graceful=True, wait=True)


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else None)
