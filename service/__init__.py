"""The tensorlib service. It has no Python interface: run the ``tensorlib`` command."""
