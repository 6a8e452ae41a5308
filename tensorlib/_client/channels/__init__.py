"""Channels: streams whose senders and subscribers use shared memory directly."""
