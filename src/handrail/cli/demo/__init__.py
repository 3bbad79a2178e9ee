"""The support desk that `handrail demo` runs."""
