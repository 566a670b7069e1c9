"""The cost model: the rates between operators, the unit cost of each kind of work, and their totals."""
