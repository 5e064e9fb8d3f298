"""Connection leases and bounded reads: every HTTP byte the package takes passes here."""
