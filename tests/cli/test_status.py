"""The process ids that `status` shows."""

import json
from contextlib import closing

from harness.cluster import eventually, run
from tokenloom.internal.rpc.security import Security
from tokenloom.v1.registry_pb2 import WORKER_STATE_READY, Load, Worker
from tokenloom_cli.connection import ConnectionSettings
from tokenloom_cli.status import show_status
from tokenloom_worker.host.lease import Leases


def test_a_local_worker_has_its_process_id(mesh):
    heading, row = run("status", "--registry", mesh.gateway.grpc_address).stdout.splitlines()

    assert (heading.split()[-1], row.split()[-1]) == ("PID", str(mesh.worker.process.pid))


def test_another_machines_worker_has_none_although_its_address_is_in_use_here(
    mesh, cluster, capsys
):
    elsewhere = Worker(id="0123456789ab", address=mesh.worker.address, state=WORKER_STATE_READY)

    with closing(Leases([cluster.addresses], Security(None, None), elsewhere)) as leases:

        def listed():
            leases.report(WORKER_STATE_READY, Load())
            show_status(ConnectionSettings(registry=cluster.addresses), as_json=True)
            return json.loads(capsys.readouterr().out)["workers"]

        [worker] = eventually(listed)

    assert (worker["address"], worker["pid"]) == (mesh.worker.address, None)
