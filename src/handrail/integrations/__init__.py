"""Handrail beside other tools. Each module needs its own extra, so this one imports none of them."""
