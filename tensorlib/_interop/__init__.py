"""DLPack, and one adapter for each framework, which imports it only when it is first used."""
