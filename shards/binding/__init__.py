"""Runs the plugins that act after a request's hosts are chosen: reserve, permit, pre-bind, bind and observer."""
