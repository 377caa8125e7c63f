import json
import re
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.cluster import Gateway, eventually, idle
from harness.loads.streams import channel_to, spec
from harness.stub_worker import script
from tokenloom.v1.generate_pb2 import StreamRequest
from tokenloom.v1.generate_pb2_grpc import GenerateServiceStub

CENSUS = [sys.executable, "-m", "tests.support.census"]


def census(service):
    def reports():
        return re.findall(r"census (.*)\n", service.log)

    before = len(reports())
    service.signal(signal.SIGUSR1)
    return json.loads(eventually(lambda: reports()[before:])[0])


@pytest.mark.slow
def test_ten_thousand_abandoned_or_failed_requests_leave_nothing_behind(cluster):
    worker = cluster.worker("--blocks", 256, command=[*CENSUS, "harness.stub_worker"])
    flags = ["--registry", cluster.addresses, "--port", 0, "--grpc-port", 0]
    gateway = cluster.start([*CENSUS, "tokenloom_cli", "gateway", *flags], Gateway)
    eventually(lambda: gateway.get("/health").status_code == 200)
    client, port = cluster.client(), gateway.port
    stub = GenerateServiceStub(cluster.enter_context(channel_to(gateway.grpc_address)))

    def over_http(status, **body):
        payload = json.dumps(body)
        head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(payload)}\r\n\r\n"
        with socket.create_connection(("127.0.0.1", port), 60) as connection:
            connection.sendall((head + payload).encode())
            assert connection.recv(12) == b"HTTP/1.1 %d" % status

    def over_grpc():
        call = stub.Stream(StreamRequest(spec=spec()))
        assert next(call).HasField("accepted")
        call.cancel()

    requests = [
        lambda: over_http(200, prompt="Hi", max_tokens=4000, stream=True),
        lambda: over_http(400, prompt="Hi", top_p=9),
        lambda: over_http(500, prompt=script(fault="nan")),
        lambda: client.complete("Hi").cancel(),
        over_grpc,
    ]

    def after(count):
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(lambda n: requests[n % len(requests)](), range(count)))
        eventually(lambda: idle(client))
        return [census(service) for service in (worker, gateway)]

    for baseline, end in zip(after(500), after(10_000), strict=True):
        assert end["tasks"] <= baseline["tasks"]
        assert end["objects"] <= 4  # a Session for each open stream, and the last request's
        assert end["rss_mib"] < baseline["rss_mib"] + 8
    assert "Traceback" not in worker.log + gateway.log
