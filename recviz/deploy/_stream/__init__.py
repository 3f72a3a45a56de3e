"""Streams changed rows from a trainer to replicas, through a directory of numbered updates.

## Several ranks

For a model under `DistributedModelParallel` or DDP, creating a `Publisher` or `Subscriber`,
`publish` and `poll` are collectives: every rank calls them together, and gets the same result. An
error on one rank is raised on all. Rank 0 alone uses the directory, and writes one file. Rows stay
in host memory and pass between ranks 4 MB at a time, which is all that NCCL needs on a GPU. Table-,
row-, column- and table-row-wise and data-parallel tables work. To publish a DDP model from one rank
alone, pass `model.module`.

## Limits

- **Time**: `publish` reads the whole model, since nothing less finds every change. A poll with
  nothing new reads one header, and does not check the replica.
- **Memory**: 8 bytes a row, and the copies for `top_k`. Rows copied at lookup are outside `memory`.
  On several ranks, so is a whole copy of any table that has no fused optimizer or is sharded in 2D.
  Rank 0 holds a whole update once to publish it, and two or three times to poll it. Other ranks
  hold their own rows.
- **Not streamed**: Optimizer state, and buffers outside the `state_dict`. Sparse buffers and extra
  state get a warning. Of buffers that differ between ranks, rank 0's go.
- **Exactness**: A changed row is missed if its fingerprint collides: about 1 chance in 2⁶⁴.
  Checksums detect accidents, not forgery.
- `max_norm`: Lookups rewrite such a replica's rows, so the subscriber follows the stream in a copy
  that it takes when created, and writes all of that at each update.
- **Managed collisions**: The map from ids to rows is streamed too, and `top_k` never holds it back.
  Keep the replica in eval mode. Refused if sharded over several ranks.
- **Refused, unless in `skip`**: Computed or meta weights, trainable DTensors, tables behind
  FBGEMM's GPU cache, and modules that recviz cannot read. Also quantized and compressed tables:
  stream into a float replica, and compress that again.
- **Tested**: On the CPU, with gloo on one and two ranks. Not on a GPU or with NCCL.
"""
