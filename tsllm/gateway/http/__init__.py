"""The gateway's HTTP side: routes, middleware, the relay of replies, and the chat page."""
