"""The user-facing exception type."""


class Refusal(ValueError):
    """A model, option or input that cannot be used. The message gives the cause and the remedy."""
