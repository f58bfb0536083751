"""Scaling studies: choosing a run, the sweeps of small runs, and the laws fitted to them."""
