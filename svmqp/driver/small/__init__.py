"""The route for small problems, whose time would otherwise go to Python. Start with `family`.

members       the problems of a family, as subsets of the same rows
row_terms     one declaration, read as a small dual
trade_offs    proves that one reading serves for every C
term_tables   one reading for many problems, and for later calls
duals         a batch of the family's duals, from those readings
batching      which problems make a batch
family        solves and checks the batches
reports       builds a problem's `Solution` when it is read
pinning       keeps a formulation's code as it was until then
solving       the way in for `solve` and `path`
stacks        the way in for duals that are given as dense arrays
"""
