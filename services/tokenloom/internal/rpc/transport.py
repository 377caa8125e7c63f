"""Defaults, limits and gRPC options, set alike at both ends."""

from tokenloom.v1.generate_pb2 import Delta

DEFAULT_REGISTRY = "127.0.0.1:21001"
LOCAL_MESH = f"127.0.0.1:50051,{DEFAULT_REGISTRY}"  # a gateway or a registry on default ports
DEFAULT_REPLICA_WAIT = 60.0

# The largest HTTP body or generation spec, apart from its images.
MAX_REQUEST_BYTES = 8 * 2**20
MAX_IMAGE_BYTES = 24 * 2**20  # of all that a request has
MAX_BODY_WITH_IMAGES_BYTES = 32 * 2**20  # they are in base64 there
MAX_IMAGES = 256
MAX_MESSAGES = 4096
MAX_PROMPT_IDS = 2**20
MAX_STOPS = 64
MAX_LISTED_TOKENS = 4096  # in logit_bias, and in stop_token_ids
MAX_EMBED_INPUTS = 2048
_MAX_MESSAGE_BYTES = 64 * 2**20

HEARTBEAT_SECONDS = 1.0
MISSED_HEARTBEATS = 3

# In a lease's initial metadata, it asks the worker to keep changes of load for its next renewal.
PACED_LEASE = ("tokenloom-reports", "paced")

SHARED_OPTIONS = (
    ("grpc.max_send_message_length", _MAX_MESSAGE_BYTES),
    # Pings find a peer that vanished from a quiet stream, such as a watch.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
)

CHANNEL_OPTIONS = (
    *SHARED_OPTIONS,
    ("grpc.max_receive_message_length", _MAX_MESSAGE_BYTES),
    ("grpc.enable_http_proxy", 0),  # http_proxy is for the internet, not for the mesh
    # Callers redial with a new channel, which must not inherit the old one's back-off.
    ("grpc.use_local_subchannel_pool", 1),
)


def credit_cost(delta: Delta) -> int:
    return len(delta.token_ids) or 1
