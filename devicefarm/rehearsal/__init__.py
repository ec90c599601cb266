"""A Device Farm on loopback, which really runs what it is sent."""
