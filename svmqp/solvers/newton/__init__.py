"""The one Newton method, which takes any point of a `Dual` to the exact optimum.

Read `method` first. It stands on `projection`, through which every kind of term enters, and on
`systems`, which solves its one linear system. `finish` runs it on working sets.
"""
