"""A mesh with a store, whose processes a test can kill and start again."""

from types import SimpleNamespace

from harness.cluster import eventually, free_port


def start(cluster, database, *gateway_flags, stores=1, workers=1, store_flags=()):
    """Starts everything at once. `restart(n)` brings store n back on its port."""
    ports = [free_port() for _ in range(stores)]
    mesh = SimpleNamespace(cluster=cluster, stores=[None] * stores)

    def restart(number=0):
        mesh.stores[number] = cluster.store(database, *store_flags, port=ports[number])

    def new_gateway():
        addresses = ",".join(f"127.0.0.1:{port}" for port in ports)
        return cluster.gateway("--store", addresses, *gateway_flags)

    mesh.restart, mesh.new_gateway = restart, new_gateway
    mesh.workers = [cluster.worker("--model", "test/stub") for _ in range(workers)]
    for number in range(stores):
        restart(number)
    mesh.gateway = new_gateway()
    for store in mesh.stores:
        store.logged("ready on")
    return mesh


def ended(client, response_id, seconds=60):
    """Polls a background response with OpenAI's client, until it has ended."""

    def poll():
        response = client.responses.retrieve(response_id)
        return response.status not in ("queued", "in_progress") and response

    return eventually(poll, seconds)
