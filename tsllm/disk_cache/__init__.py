"""The prefix cache's second tier: KV blocks and recurrent states as files, which outlast an eviction or a restart."""
