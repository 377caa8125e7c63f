"""The dialects that the gateway speaks."""

from tokenloom_gateway.dialects import fastchat
from tokenloom_gateway.dialects.anthropic import routes as anthropic
from tokenloom_gateway.dialects.batches import routes as batches
from tokenloom_gateway.dialects.openai import routes as openai
from tokenloom_gateway.dialects.responses import routes as responses
from tokenloom_gateway.dialects.scoring import routes as scoring
from tokenloom_gateway.dialects.tgi import routes as tgi

# The first also words the errors of every path that belongs to no dialect.
DIALECTS = [
    openai.DIALECT,
    responses.DIALECT,
    batches.DIALECT,
    anthropic.DIALECT,
    tgi.DIALECT,
    fastchat.DIALECT,
    *scoring.DIALECTS,
]
