"""The proof of the promises: one workload and one checker, under a simulation and under real chaos."""
