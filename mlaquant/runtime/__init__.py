"""The decode runtime: it runs a checkpoint from its packed bytes, as engines do."""
