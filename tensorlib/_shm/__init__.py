"""Object files in shared memory: their format, mapping them, and filling them."""
