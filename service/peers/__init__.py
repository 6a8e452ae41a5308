"""Fetching from the services of other machines."""
