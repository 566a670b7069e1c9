"""One `OperatorSpec` for each physical operator of the SPE."""
