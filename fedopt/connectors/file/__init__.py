"""The file connector: listing, partition directories, pipes and tailing."""
