"""The SPE's join operators."""
