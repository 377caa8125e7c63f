"""Products of quantised matrices, against the same matrices widened by the gguf library."""

import ctypes

import numpy as np
import pytest
import torch
from llvmlite import binding, ir

from harness.models.encoded import product, random_blocks, run, widened
from tokenloom_worker.checkpoint.quant.encodings import Encoding
from tokenloom_worker.kernels.cpu.formats.coded import dots
from tokenloom_worker.kernels.cpu.vector import INTS
from tokenloom_worker.kernels.formats import WeightFormat
from tokenloom_worker.kernels.interface import Activation, Linear

DEPTH = 512
QUICK = (Encoding.Q4_K, Encoding.Q6_K)
ENCODINGS = [pytest.param(e, marks=[pytest.mark.slow] * (e not in QUICK)) for e in Encoding]


def stored(encoding, outputs, **fields):
    blocks = random_blocks(encoding, outputs, DEPTH, seed=outputs)
    linear = Linear(blocks, stored_as=WeightFormat.named(encoding.label), **fields)
    return linear, widened(encoding, blocks)


def inputs(rows):
    """Eight bits hold these exactly: each run's largest is 127 times a power of two."""
    x = torch.randint(-127, 128, (rows, DEPTH // 32, 32), generator=torch.manual_seed(0)).float()
    x[..., 0], x[0], x[1] = 127, 127, -127
    return (x * 2.0 ** torch.randint(-9, -5, (rows, DEPTH // 32, 1))).flatten(1)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_product_is_exact_and_the_same_in_any_batch(encoding):
    (linear, weight), x = stored(encoding, 120), inputs(103)

    whole = product([linear], x)

    torch.testing.assert_close(whole, x @ weight.T, atol=2e-4, rtol=1e-5)
    for rows in range(1, 8):
        assert torch.equal(product([linear], x[-rows:], threads=1), whole[-rows:])


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_repacking_loses_nothing_and_adds_nothing(encoding):
    linear, weight = stored(encoding, 64)

    def record(graph, _, out):
        graph.embed(table := graph.pack(WeightFormat.FLOAT32, linear), out, 1)
        assert table.panels.nbytes == linear.weight.nbytes

    assert torch.equal(run(record, inputs(64), DEPTH), weight)


def test_a_fused_matrix_mixes_formats_and_orders():
    # Runs of 32 stay together, so that the inputs are still exact.
    order = torch.arange(DEPTH).view(-1, 32).roll(3, 0).flatten()
    bias, floats, x = torch.randn(21), torch.randn(5, DEPTH) / 10, inputs(9)
    (a, wa), (b, wb) = stored(Encoding.Q4_K, 37), stored(Encoding.Q6_K, 21, bias=bias)
    c, wc = stored(Encoding.Q6_K, 65, order=order)

    out = product([a, Linear(floats), b, c], x)

    expected = torch.cat([x @ wa.T, x @ floats.T, x @ wb.T + bias, x[:, order] @ wc.T], dim=1)
    torch.testing.assert_close(out, expected, atol=2e-4, rtol=1e-5)


@pytest.mark.parametrize("second", QUICK)
def test_a_gate_may_have_another_format_than_what_it_gates(second):
    (gate, of_gate), (up, of_up), x = stored(Encoding.Q4_K, 40), stored(second, 40), inputs(9)

    def record(graph, source, out):
        matrix = graph.pack_gated(WeightFormat.FLOAT32, gate, up)
        graph.gated_linear(source, matrix, out, Activation.SILU)

    expected = torch.nn.functional.silu(x @ of_gate.T) * (x @ of_up.T)
    torch.testing.assert_close(run(record, x, 40), expected, atol=2e-3, rtol=1e-4)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_what_is_not_finite_is_not_lost_in_integers(value):
    x = inputs(3)
    x[1, 77] = value

    out = product([stored(Encoding.Q4_K, 32)[0]], x)

    assert out.isfinite().any(dim=1).tolist() == [True, False, True]


def module_of(kind, largest, triple):
    """dots(codes, x, out) sums eight vectors. Then the first one's codes go through a table."""
    module = ir.Module()
    module.triple = triple
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [INTS.as_pointer()] * 3), "dots")
    builder = ir.IRBuilder(function.append_basic_block())

    def at(argument, index):
        return builder.gep(function.args[argument], [ir.IntType(32)(index)])

    sums = kind(builder, largest)
    for index in range(8):
        sums.add(*(builder.load(at(argument, index), align=1) for argument in (0, 1)))
    builder.store(sums.total(), at(2, 0), align=1)
    low = builder.and_(builder.load(at(0, 0), align=1), ir.Constant(INTS, [0x0F0F0F0F] * 16))
    builder.store(kind.look_up(builder, range(40, 24, -1), low), at(2, 1), align=1)
    builder.ret_void()
    return binding.parse_assembly(str(module))


def machine_for(kind, triple):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    features = ",".join(f"+{need}" for need in kind.needs)
    return binding.Target.from_triple(triple).create_target_machine(features=features, jit=True)


@pytest.mark.parametrize("kind", dots.usable_kinds())
@pytest.mark.parametrize("bits", [4, 5, 6, 7])
def test_all_of_this_processors_instructions_give_the_same_sums(kind, bits):
    largest, triple, random = 2**bits - 1, binding.get_process_triple(), np.random.default_rng(0)
    codes = random.integers(0, largest + 1, (8, 16, 4), np.uint8)
    x, out = random.integers(-127, 128, (8, 16, 4), np.int8), np.zeros((2, 16), np.int32)
    codes[:, :2], x[:, 0], x[:, 1] = largest, 127, -127
    module, machine = module_of(kind, largest, triple), machine_for(kind, triple)

    with binding.create_mcjit_compiler(module, machine) as engine:
        call = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(engine.get_function_address("dots"))
        call(codes.ctypes.data, x.ctypes.data, out.ctypes.data)

    assert out[0].tolist() == (codes.astype(int) * x).sum(axis=(0, 2)).tolist()
    assert out[1].tobytes() == (40 - codes[0] % 16).tobytes()


@pytest.mark.parametrize(
    ("kind", "architecture", "instruction"),
    [
        (dots.Avx512Vnni, "x86_64", "vpdpbusd"),
        (dots.AvxVnni, "x86_64", "vpdpbusd"),
        (dots.Avx512, "x86_64", "vpmaddubsw"),
        (dots.Avx2, "x86_64", "vpmaddubsw"),
        (dots.ArmDots, "aarch64", "sdot"),
    ],
)
def test_other_processors_get_their_own_instructions(kind, architecture, instruction):
    triple = f"{architecture}-unknown-linux-gnu"

    assert instruction in machine_for(kind, triple).emit_assembly(module_of(kind, 15, triple))
