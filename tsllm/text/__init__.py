"""Everything between text and token ids: tokenizers, chat templates, and parsers for a model's output."""
