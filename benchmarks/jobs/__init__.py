"""Each module is one kind of work: jaxmlr's way to do it, the peers' ways, and the reference."""
