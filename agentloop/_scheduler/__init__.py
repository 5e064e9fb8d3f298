"""Many turns: admission, shared connections and shutdown."""
