"""The contracts that the other rooms share: controllers, costs, signals, faults, arrays and files."""
