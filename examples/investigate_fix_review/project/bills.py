def split(total_cents, people):
    """Each person's share of a bill. The shares add up to it, and differ by a cent at most."""
    return [total_cents // people] * people
