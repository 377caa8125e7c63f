"""The sublayers that work on each token alone: MLPs, experts, and both side by side."""

from tokenloom_worker.kernels.interface import Activation, Experts, Matrix, Routing, Rows
from tokenloom_worker.models.recording.recorder import Recorder
from tokenloom_worker.models.recording.residual import Residual
from tokenloom_worker.models.spec import BranchesSpec, MlpSpec, MoeSpec
from tokenloom_worker.resources import return_freed_memory


def feed_forward(
    r: Recorder[Matrix, Rows],
    spec: MlpSpec | MoeSpec | BranchesSpec,
    x: Rows,
    residual: Residual[Matrix, Rows],
) -> None:
    if isinstance(spec, MlpSpec) and not spec.output_gate:
        residual.add_product(_gated(r, spec, r.normed(x, spec.norm)), spec.down, spec.output_norm)
    elif not isinstance(spec, BranchesSpec):
        residual.add(_branch(r, spec, x, "sum"), spec.output_norm)
    else:
        for index, branch in enumerate(spec.branches):
            out = _branch(r, branch, x, "branch" if index else "sum")
            r.norm_in_place(out, r.spec.width, branch.output_norm)
            if index:
                r.graph.add(out, r.rows("sum", r.spec.width), 1)
        residual.add(r.rows("sum", r.spec.width), spec.output_norm)


def _gated(r: Recorder[Matrix, Rows], mlp: MlpSpec, x: Rows) -> Rows:
    gated = r.own_rows("gated", mlp.up.outputs)
    r.graph.gated_linear(x, r.gated_matrix(mlp), gated, mlp.activation)
    return gated


def _branch(r: Recorder[Matrix, Rows], spec: MlpSpec | MoeSpec, x: Rows, purpose: str) -> Rows:
    """Its result, before any output norm."""
    if isinstance(spec, MoeSpec):
        _mixture(r, spec, x, out := r.rows(purpose, r.spec.width))
        return out
    normed = r.normed(x, spec.norm)
    out = r.product(purpose, _gated(r, spec, normed), spec.down)
    if spec.output_gate:
        r.graph.gate(out, r.product("gate", normed, spec.output_gate), Activation.SIGMOID)
    return out


def _mixture(r: Recorder[Matrix, Rows], moe: MoeSpec, x: Rows, out: Rows) -> None:
    router, weights = moe.router, r.weights
    normed = r.normed(x, moe.norm)
    routed = r.normed(x, router.norm, "routed") if router.norm else normed
    scores = r.product("scores", routed, router.scores)
    if router.input_scale != 1:
        assert not router.scores.bias  # so the product is linear in its input
        r.graph.scale(scores, router.input_scale)
    routing = Routing(
        chosen=router.chosen,
        sigmoid=router.sigmoid,
        normalize=router.normalize,
        scale=router.scale,
        groups=router.groups,
        open_groups=router.open_groups,
        choice_bias=weights.tensor(router.choice_bias) if router.choice_bias else None,
        expert_scales=weights.tensor(router.expert_scales) if router.expert_scales else None,
    )
    gated = [r.gated_matrix(expert) for expert in moe.experts]
    return_freed_memory()
    down = [r.matrix(expert.down) for expert in moe.experts]
    r.graph.experts(normed, scores, routing, Experts(gated, down, moe.activation, moe.limit), out)
