"""The ten laws that every result obeys, each stated once and run over every way in."""
