"""Fetching from the services of other machines."""

from .copies import Peers
from .origins import check_settings

__all__ = ["Peers", "check_settings"]
