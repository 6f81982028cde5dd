"""The optional weighers. A weigher that also exists in Nova keeps Nova's name."""
