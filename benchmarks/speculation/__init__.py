"""The speed of replies with drafts, beside none and beside other servers."""
