"""The store itself. It knows no transport, and all of its state belongs to one event loop."""
