"""`treeship-a2a proxy`: the middleware, over a forwarder to an agent in any language."""
