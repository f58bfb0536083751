"""From raw documents to token shards. Loads no torch."""
