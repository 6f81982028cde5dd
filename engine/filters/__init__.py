"""The filters. Those in `stated`, `fit`, `enabled` and `groups` always apply; a shard chooses among the rest."""
