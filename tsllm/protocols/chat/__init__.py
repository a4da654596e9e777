"""What the chat APIs share: a conversation to a prompt, and engine output to reply events."""
