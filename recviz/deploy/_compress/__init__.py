"""`compress`: smaller tables, chosen by the loss.

1. Each band of each table is ablated, as `ablate` does. The fields of a table are taken together.
2. A table's rows are turned onto its principal components, and grouped in tiers by their training
   lookups. A tier gives each component 0, 1, 2, 4 or 8 bits. With none, its rows are its mean: that
   is pruning.
3. A choice's expected harm is a band's gain times the share of its variance that is lost, from a
   sample of the rows. Bytes go where they save most harm. A small table may stay whole.
4. A band's gain is noisy, so three plans trust it to different degrees. All are built, and the loss
   picks one. A tolerance repeats that for eight sizes.

Which tier a row is in, and where its bytes are, costs 1.5 bits a row for two tiers, 3 for four and
6 for more.
"""
