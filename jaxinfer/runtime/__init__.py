"""What runs on the device: buckets, compiled steps, KV arrays and the sampler."""
