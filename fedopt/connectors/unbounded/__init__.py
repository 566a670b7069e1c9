"""The base of sources whose rows arrive over time: prefetching, and checks of the inferred schema."""
