"""HTTP to a provider."""
