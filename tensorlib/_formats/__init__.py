"""Files in and out. Readers describe where tensors lie, and writers yield chunks of bytes."""
