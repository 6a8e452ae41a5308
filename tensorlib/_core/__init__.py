"""All that the client and the service share: formats, rules and the way into shared memory."""
