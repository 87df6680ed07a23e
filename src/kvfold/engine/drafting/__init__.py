"""Speculative decoding: drafters guess the next tokens of a reply, and one step of the model checks them all.

A guess is kept only if it is the token that would have been drawn anyway, so a wrong one costs time and nothing else.
`choice` picks a model's drafters, and `speculator` decides how much each of them drafts.
"""
