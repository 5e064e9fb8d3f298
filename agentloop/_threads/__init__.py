"""A caller's stored conversations, for any protocol to serve.

A protocol reads what its client sends into a `Request`, has `find_or_start` give the turn, and
translates that turn's events with the help of `OpenCalls`. It is refused with a `Refusal`.
"""
