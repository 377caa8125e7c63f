"""The parts of a mixture of experts, under transformers' names."""

from typing import Any

from tokenloom_worker.models.families.parts.dense import Parts
from tokenloom_worker.models.spec import (
    ExpertSpec,
    FusedRows,
    LinearSpec,
    MoeSpec,
    Precision,
    RouterSpec,
    Stack,
    UnsupportedError,
)


def router(parts: Parts, name: str, count: int, **fields: Any) -> RouterSpec:
    """Further keywords set those fields."""
    usual: dict[str, Any] = {
        "scores": LinearSpec(name, count, parts.width, precision=Precision.FLOATS),
        "chosen": getattr(parts.config, "num_experts_per_tok", None),
    }
    spec = RouterSpec(**usual | fields)
    open_experts = count // spec.groups * spec.open_groups
    if count % spec.groups or not 0 < spec.chosen <= open_experts <= count:
        raise UnsupportedError(f"a router that chooses {spec.chosen} of {open_experts} experts")
    return spec


def experts(
    parts: Parts,
    stem: str,
    count: int,
    inner: int,
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    *,
    bias: bool = False,
    interleaved: bool = False,
    transposed: bool | None = False,
) -> tuple[ExpertSpec, ...]:
    """`names` are those of an expert that is stored alone. The rest describe the two stacks."""
    halves = FusedRows.split(1, 1, groups=inner) if interleaved else FusedRows.split(inner, inner)
    gates, ups = (Stack(f"{stem}.gate_up_proj", count, half, transposed) for half in halves)
    downs = Stack(f"{stem}.down_proj", count, None, transposed)
    (gate, up, down), width = names, parts.width
    return tuple(
        ExpertSpec(
            LinearSpec(f"{stem}.{n}.{gate}", inner, width, bias, stacked=(gates, n)),
            LinearSpec(f"{stem}.{n}.{up}", inner, width, bias, stacked=(ups, n)),
            LinearSpec(f"{stem}.{n}.{down}", width, inner, bias, stacked=(downs, n)),
        )
        for n in range(count)
    )


def moe(
    parts: Parts, index: int, router: RouterSpec, experts: tuple[ExpertSpec, ...], **fields: Any
) -> MoeSpec:
    """Further keywords set those fields."""
    usual: dict[str, Any] = {"norm": parts.norm(index, "post_attention_layernorm")}
    if "activation" not in fields:
        usual["activation"] = parts.activation
    return MoeSpec(router=router, experts=experts, **usual | fields)
