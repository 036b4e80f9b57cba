"""What gates saw: records, their signed envelopes, the keys, and the store."""
