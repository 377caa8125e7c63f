"""Every field of the proto's Parameters has a row in the table, and reaches every layer."""

from dataclasses import fields

import pytest
from google.protobuf.descriptor import FieldDescriptor

from tokenloom import TokenloomError
from tokenloom.internal import requests
from tokenloom.internal.parameters import ADDED_LATER, SCALAR_TYPES, TABLE
from tokenloom.v1 import generate_pb2 as pb
from tokenloom.v1.model_pb2 import Model
from tokenloom_gateway.dialects.common.requests.fields import SamplingBody
from tokenloom_worker.checkpoint.defaults import default_parameters
from tokenloom_worker.engine.sequence import SamplingParams
from tokenloom_worker.host.checks.parameters import apply_update, resolve
from tokenloom_worker.runtimes.pipeline.prepare import to_sampling_params
from tokenloom_worker.runtimes.upstream import engines
from tokenloom_worker.runtimes.upstream.translation.sampling import sampling_fields

FIELDS = {f.name: f for f in pb.Parameters.DESCRIPTOR.fields if f.name != "answer_format"}
COLLECTION_SAMPLES = {"logit_bias": {7: 1.5}, "stop": ["."], "stop_token_ids": [7]}
READ_FROM_THE_TEXT = {"stop", "include_stop_text"}  # the engine never sees text


def sample(name):
    """A valid value that is not neutral."""
    if name in COLLECTION_SAMPLES:
        return COLLECTION_SAMPLES[name]
    low, high = TABLE[name].bounds or (0, None)
    return {bool: True, int: low + 5, float: low + ((high or 9) - low) / 3}[SCALAR_TYPES[name]]


def model(**generation_config):
    defaults = default_parameters(generation_config)
    return Model(vocab_size=100, context_length=50, end_token_ids=[1], defaults=defaults)


def spec_for(**body):
    return requests.completion_start("Hi", SamplingBody(**body).options()).spec


def sampling_params(**body):
    resolved = resolve(spec_for(**{"seed": 1} | body).parameters, model(), 1)
    return to_sampling_params(resolved, model(), 0)


def test_the_table_has_the_protos_fields_and_types():
    kinds = {FieldDescriptor.TYPE_DOUBLE: float, FieldDescriptor.TYPE_BOOL: bool}

    assert set(TABLE) == set(FIELDS)
    assert {name: kinds.get(FIELDS[name].type, int) for name in SCALAR_TYPES} == SCALAR_TYPES


@pytest.mark.parametrize("name", FIELDS)
def test_a_body_field_reaches_the_worker_and_the_engine(name):
    value = sample(name)

    for spelling in (name, *TABLE[name].aliases):
        assert spec_for(**{spelling: value}).parameters == pb.Parameters(**{name: value})
    assert (sampling_params(**{name: value}) == sampling_params()) == (name in READ_FROM_THE_TEXT)


def test_the_engines_own_defaults_are_neutral_but_greedy():
    defaults = {field.name: field.default for field in fields(SamplingParams)}
    neutral = {n: row.neutral for n, row in TABLE.items() if row.neutral is not None}

    assert {n for n in neutral.keys() & defaults if neutral[n] != defaults[n]} == {"temperature"}


@pytest.mark.parametrize("name", [name for name, row in TABLE.items() if row.bounds])
def test_a_number_is_bounded_and_takes_the_checkpoints_default(name):
    row, value = TABLE[name], sample(name)

    with pytest.raises(TokenloomError, match=f"^{name} must be"):
        resolve(pb.Parameters(**{name: row.bounds[0] - 1}), model(), 1)
    if row.config_key:
        assert getattr(resolve(pb.Parameters(), model(**{row.config_key: value}), 1), name) == value


@pytest.mark.parametrize("name", [name for name in ADDED_LATER if name in SCALAR_TYPES])
def test_a_later_field_is_unset_while_neutral_so_that_older_replicas_can_resume(name):
    for given in ({}, {name: TABLE[name].neutral}):
        assert not resolve(pb.Parameters(**given), model(), 1).HasField(name)


@pytest.mark.parametrize("name", [n for n in ADDED_LATER if TABLE[n].config_key])
def test_a_neutral_value_overrides_the_checkpoint_after_a_resume_or_an_update_too(name):
    tuned = model(**{TABLE[name].config_key: sample(name)})
    accepted = resolve(pb.Parameters(**{name: TABLE[name].neutral}), tuned, 1)

    assert getattr(to_sampling_params(accepted, tuned, 0), name) == TABLE[name].neutral
    assert resolve(accepted, tuned, 1) == accepted
    assert apply_update(accepted, pb.Update(), tuned, 1) == accepted


@pytest.mark.parametrize("engine", [engines.UNKNOWN, *engines.KNOWN.values()], ids=lambda e: e.name)
def test_an_upstream_is_sent_a_parameter_or_the_request_is_refused_by_name(engine):
    for name in set(FIELDS) - READ_FROM_THE_TEXT:
        row, spec = TABLE[name], spec_for(**{name: sample(name)})
        lacked = name == "logit_bias" and not engine.takes_logit_bias
        if (row.openai and not lacked) or engine.name in row.engines:
            sent = sampling_fields(spec, spec.parameters, engine)
            assert list(sent) == [row.spellings.get(engine.name, name)]
        else:
            with pytest.raises(TokenloomError, match=f"^{name} is not supported"):
                sampling_fields(spec, spec.parameters, engine)
