"""What a request does outside the scheduler: how it is cancelled, and how it takes turns with other requests."""
