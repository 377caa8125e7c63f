"""The commands that run a service."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from tokenloom_cli.commands.errors import reporting_errors
from tokenloom_cli.config.settings import Joining, Scaling
from tokenloom_cli.options import build, flag, model_argument, with_options
from tokenloom_cli.processes.service import require_torch, run_service
from tokenloom_gateway.settings import GatewaySettings
from tokenloom_registry.settings import RegistrySettings
from tokenloom_service.settings import Scope
from tokenloom_store.settings import StoreSettings
from tokenloom_worker.settings import DEFAULT_MODEL, WorkerSettings


@with_options(
    Scaling, GatewaySettings, Joining, WorkerSettings, StoreSettings, without=Scope.SET_BY_SERVE
)
def serve(
    context: typer.Context,
    models: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="MODEL", help=f"Hub ids, folders or GGUF files. Default: {DEFAULT_MODEL}"
        ),
    ] = None,
    config: Annotated[
        Path | None,
        flag(
            "config",
            help="Options and models, as YAML. `tokenloom reload` applies edits.",
            metavar="FILE",
        ),
    ] = None,
    lora_adapters: Annotated[str, flag("lora_adapters", hidden=True)] = "",
    **values: Any,
) -> None:
    """Serve models over HTTP and gRPC.

    Runs a registry, workers, a store and a gateway, and restarts any that crashes.

      tokenloom serve HuggingFaceTB/SmolLM2-360M-Instruct --workers 2
      tokenloom serve NAME --upstream http://localhost:8080/v1
      tokenloom serve --config fleet.yaml
    """
    from tokenloom_cli.config.plan import Invocation
    from tokenloom_cli.serve import serve

    sources = {name: context.get_parameter_source(name) for name in values}
    given = {name for name, source in sources.items() if source and "DEFAULT" not in source.name}
    if lora_adapters:
        values["adapters"] = ",".join(filter(None, (values["adapters"], lora_adapters)))
        given.add("adapters")
    with reporting_errors():
        serve(Invocation(models or [], values, given, config and config.expanduser().absolute()))


@with_options(RegistrySettings)
def registry(**values: Any) -> None:
    """Run a registry, which tracks workers."""
    from tokenloom_registry.server import serve

    settings = build(RegistrySettings, values)
    run_service("registry", partial(serve, settings), settings)


@with_options(WorkerSettings)
def worker(
    model: Annotated[
        str, model_argument("A hub id, a folder, a GGUF file, or an upstream's name.")
    ],
    **values: Any,
) -> None:
    """Run a worker, which serves one model."""
    with reporting_errors():
        settings = build(WorkerSettings, values, model=model)
        if settings.upstream is None:
            require_torch()
            from tokenloom_worker.server import serve
        else:
            from tokenloom_worker.runtimes.upstream.server import serve
    run_service("worker", partial(serve, settings), settings)


@with_options(StoreSettings)
def store(**values: Any) -> None:
    """Run a store, which keeps responses, files and batches."""
    from tokenloom_store.server import serve

    with reporting_errors():
        settings = build(StoreSettings, values)
    run_service("store", partial(serve, settings), settings)


@with_options(GatewaySettings)
def gateway(**values: Any) -> None:
    """Run a gateway, which offers the mesh over HTTP and gRPC."""
    from tokenloom_cli.gateway import run_gateway

    run_gateway(build(GatewaySettings, values))
