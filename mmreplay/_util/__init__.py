"""Small tools that know nothing of replay buffers."""
