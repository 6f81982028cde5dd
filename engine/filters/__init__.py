"""The filters. Those in `stated`, `terms`, `fit`, `enabled` and `groups` always apply; a shard chooses the rest."""
