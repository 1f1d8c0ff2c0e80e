"""When a request may be sent, and to which endpoint."""
