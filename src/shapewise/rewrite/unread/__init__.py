"""Computing only the elements that are read.

A *pick* is a Slice, a Gather of known indices or an output of a Split: it reads some *rows*, which are positions along
any one axis. A *cut* is the nodes that only picks read, set up to compute just those rows.
"""
