"""Work that is done off the event loop: on threads, in helper processes and in temporary files."""
