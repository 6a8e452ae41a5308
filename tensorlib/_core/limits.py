"""The limits on input. docs/reference/limits.md lists them, and a test keeps the two in step."""

KIB = 1 << 10
MIB = 1 << 20

RANK = 64
NAME_BYTES = 200
INDEX_CHARS = 4096
TAKE_ROWS = 4096  # so that any list fits in a URL
TAKE_BYTES = 256 * MIB
CHOSEN_MEMBERS = 1024
QUERY_NAMES = 64
HANDLE_CHARS = 16 * KIB
METADATA_BYTES = MIB
SEAL_METADATA_BYTES = 3000  # beyond what the draft was created with
HEADER_BYTES = 16 * MIB
MEMBERS = 100_000
NESTING = 32
BASES = 64
JSON_BYTES = 32 * MIB
JSON_VALUES = 1_000_000
URL_BYTES = 65_535  # the most that the HTTP parser can take apart
REQUEST_HEAD_BYTES = 128 * KIB
CONNECTIONS = 4096
WAITERS = 2048
QUEUE_CLAIMS = 4096
SNAPSHOTS = 16
HTTP_DRAFTS = 1024
DOCUMENT_BYTES = 2 * MIB
USAGE_OWNERS = 100  # of each kind
CHANNELS = 1024
CHANNEL_WAITERS = 256
CHANNEL_DEPTH = 1024
# These three are fixed by the format of a channel's ring.
CHANNEL_MEMBERS = 256
NAMED_SUBSCRIPTIONS = 32
CLAIMS = 128
