"""The store under `--database none`. It stays up, since compose would restart one that exits."""

import logging
from typing import Any

import grpc
from google.protobuf.empty_pb2 import Empty

from tokenloom.internal.reasons import Reason
from tokenloom.internal.rpc import addresses, failures
from tokenloom_service.process import OnReady, Shutdown
from tokenloom_service.rpc.server import RpcServer
from tokenloom_store.settings import StoreSettings

log = logging.getLogger(__name__)


async def serve(settings: StoreSettings, on_ready: OnReady) -> None:
    server = RpcServer(settings.host, settings.port, settings.authenticator())
    server.grpc.add_generic_rpc_handlers([_RefuseEveryCall()])
    shutdown = Shutdown()
    await server.start([])
    log.info("storing nothing, because --database is none")
    log.info("ready on %s", addresses.join(settings.host, server.port))
    on_ready({"port": server.port})
    await shutdown.requested.wait()
    await server.stop()


class _RefuseEveryCall(grpc.GenericRpcHandler):
    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        if not handler_call_details.method.startswith("/tokenloom."):
            return None  # health or reflection
        return grpc.unary_stream_rpc_method_handler(_refuse, Empty.FromString)


async def _refuse(request: Empty, context: Any) -> None:
    message = "this server stores nothing: its store was started with --database none"
    await failures.abort(context, Reason.NO_STORE.error(message))
