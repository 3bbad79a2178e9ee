"""What an application declares: frozen values, checked when they are made."""
