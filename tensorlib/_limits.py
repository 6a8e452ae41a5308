"""The limits on input. docs/limits.md lists them, and a test keeps the two in step."""

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

RANK = 64
NAME_BYTES = 200
INDEX_CHARS = 4096
HANDLE_CHARS = 16 * KIB
METADATA_BYTES = MIB
HEADER_BYTES = 16 * MIB
MEMBERS = 100_000
NESTING = 32
JSON_BYTES = 32 * MIB
JSON_VALUES = 1_000_000
CONNECTIONS = 4096
WAITERS = 2048
