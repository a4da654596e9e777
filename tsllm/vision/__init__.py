"""Images: from a URL to pixels, and through a model's vision tower into a prompt."""
