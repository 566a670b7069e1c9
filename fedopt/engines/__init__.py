"""The engines that run physical operators, behind one protocol."""
