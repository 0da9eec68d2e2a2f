"""The choice of the columns that tell components apart.

`partitions` proposes groups of rows. From each proposal, `choice` runs EM with an M-step that also
gives every column the freedom that pays its `charges`. `search` keeps the best run.
"""
