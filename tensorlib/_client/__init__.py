"""The client: connecting to a store, and everything that goes through its service."""
