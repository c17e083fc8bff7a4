"""Building and measuring on a Dask cluster. Only this package imports Dask.

The collector decides what runs where, as on one machine. Dask finds the workers, holds their GPU
resource and carries the calls. `services` runs on the workers, the rest here.
"""
