"""A thread's entries, and the pure fold from them to its state."""
