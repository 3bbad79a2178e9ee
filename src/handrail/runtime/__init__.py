"""The facade: what an application calls, and the scheduling of turns behind it."""
