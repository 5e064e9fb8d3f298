"""Wire formats and SSE. Bytes go in and values come out; nothing here does I/O."""
