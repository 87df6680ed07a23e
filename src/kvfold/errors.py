"""The errors that kvfold raises."""


class KvfoldError(Exception):
    """Base of every error raised for bad input or a bad file. The message names the cause."""


class ContextLengthError(KvfoldError):
    """A request is longer than the context, or than the cache's memory can hold."""
