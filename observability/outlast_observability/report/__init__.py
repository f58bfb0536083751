"""The page that `outlast report` writes, derived from what an output holds."""
