"""One turn: the agent, the loop, its workers and its events."""
