"""The support turn in each framework. A module's `open_peer(directory, variant)` yields `turn(thread, text)`."""
