"""The parts of `tensorlib.plasma`. They use only the public names of tensorlib."""
