"""`Buffer.to_device`: the host says which rows, and a device holds and gathers their values."""
