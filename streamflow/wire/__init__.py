"""Stream framing and one codec for each API format. Nothing here does I/O."""
