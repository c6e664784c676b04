"""Job execution in other processes, on this machine or on a Ray cluster.

The *driver* is the process that the user started. It dispatches jobs to *workers*. Each worker has
one or more *slots*: threads that each run one job at a time.
"""
